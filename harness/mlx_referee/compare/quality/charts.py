"""Plots the grades against speed, size and position. Pure."""

from collections.abc import Sequence

from mlx_referee.compare.conclusion import has_a_graded_difference
from mlx_referee.compare.quality.figures import ROUNDING_KL
from mlx_referee.compare.quality.wording import GradedModel, graded_models, size_text, top_tokens_of
from mlx_referee.formats.comparison import Comparison
from mlx_referee.publish.charts.axes import Axis, linear_axis, log_axis
from mlx_referee.publish.charts.drawing import Chart, ChartRow
from mlx_referee.publish.charts.series import (
    Dots,
    Extent,
    Intervals,
    Labels,
    Level,
    Line,
    Point,
    Series,
    y_values,
)

TITLE = "The KL divergence from the reference, by speed or size, and by position"
_LABEL_CHARACTERS = 8
_ROOM_FOR_LABELS = 0.25


def quality_charts(comparison: Comparison) -> list[ChartRow]:
    """There are none unless some model differs."""
    models = graded_models(comparison)
    if not any(has_a_graded_difference(model.record) for model in models):
        return []
    originals = {model.quality.model for model in models}
    charts = [_trade_chart(models, comparison.max_kl), _position_chart(models)]
    return [ChartRow(charts, heading=min(originals) if len(originals) == 1 else "")]


def _trade_chart(models: Sequence[GradedModel], max_kl: float | None) -> Chart:
    speedups = [model.speed.speedup for model in models if model.speed and model.speed.speedup]
    is_timed = len(speedups) == len(models)
    places = speedups if is_timed else [model.grade.head_bytes / 1e6 for model in models]
    dots = []
    labels = []
    intervals = []
    for model, x, name in zip(models, places, _short_names(models), strict=True):
        size = size_text(model.grade.head_bytes)
        kl = _shown(model.quality.kl)
        low, high = model.quality.kl_ci95
        dots.append(Point(x, kl, f"{model.name}, {size}: {model.quality.kl:.3g}"))
        labels.append(Point(x, _shown(high), f"{name} {size}"))
        intervals.append(Extent(x, max(low, kl / 10), _shown(high)))
    series: list[Series] = [Level(max_kl, name="limit", muted=True)] if max_kl else []
    series += [Intervals(intervals), Dots(dots), Labels(labels)]
    return Chart(
        title=f"{_measure(models)} against {'speed' if is_timed else 'size'}",
        summary=f"The KL divergence is {'; '.join(dot.text for dot in dots)}.",
        x=_roomy_axis(places),
        x_title="speedup" if is_timed else "megabytes",
        y=log_axis(y_values(series)),
        series=series,
    )


def _position_chart(models: Sequence[GradedModel]) -> Chart:
    series: list[Series] = []
    labels = []
    positions = []
    for model, name in zip(models, _short_names(models), strict=True):
        ranges = model.grade.by_position
        points = [Point((each.first + each.last) / 2, _shown(each.kl)) for each in ranges]
        series += [Line(points), Dots(points)]
        labels.append(points[len(points) // 2]._replace(text=name))
        positions += [ranges[0].first, ranges[-1].last]
    if len(models) > 1:
        series.append(Labels(labels))
    return Chart(
        title=f"{_measure(models)} by position",
        summary=f"The mean KL divergence, from position {min(positions):,} to {max(positions):,}.",
        x=linear_axis(positions),
        x_title="tokens into the text",
        y=log_axis(y_values(series)),
        series=series,
    )


def _measure(models: Sequence[GradedModel]) -> str:
    top_tokens = top_tokens_of(models)
    return "KL" if top_tokens is None else f"KL (top {top_tokens})"


def _shown(kl: float) -> float:
    """A logarithmic axis has no zero, and what is under this is only rounding."""
    return max(kl, ROUNDING_KL)


def _roomy_axis(values: Sequence[float]) -> Axis:
    room = _ROOM_FOR_LABELS * ((max(values) - min(values)) or max(values))
    return linear_axis([max(min(values) - room, 0), max(values) + room])


def _short_names(models: Sequence[GradedModel]) -> list[str]:
    """Conversions' names differ at their ends, as in -4bit and :Q8_0."""
    names = [model.name for model in models]
    endings = [name.replace(":", "-").rpartition("-")[2] for name in names]
    if len(set(endings)) == len(endings):
        names = endings
    return [name[-_LABEL_CHARACTERS:] for name in names]
