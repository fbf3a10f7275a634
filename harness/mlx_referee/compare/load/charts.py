"""Plots each latency against the rate. Pure."""

from collections.abc import Sequence

from mlx_referee.compare.load.results import MEDIAN, Latency
from mlx_referee.compare.load.wording import percentile_name
from mlx_referee.compare.rounding import figure
from mlx_referee.formats.comparison import Comparison, ModelRecord
from mlx_referee.formats.load import LoadResult
from mlx_referee.publish.charts.axes import linear_axis, log_axis
from mlx_referee.publish.charts.drawing import Chart
from mlx_referee.publish.charts.series import Dots, Level, Line, Point, Series, y_values


def load_charts(record: ModelRecord, comparison: Comparison) -> list[Chart]:
    """There are none unless the model has several rates."""
    results = [result for result in comparison.loads if result.model == record.model]
    if record.load is None or len(results) < 2:
        return []
    limits = {
        "first token": record.load.limits.first_token_seconds,
        "between tokens": record.load.limits.between_tokens_seconds,
    }
    medians_first = sorted(results[0].latencies, key=lambda each: each.percentile != MEDIAN)
    return [
        _chart(results, each.latency, each.percentile, limits[each.latency])
        for each in medians_first
    ]


def _chart(
    results: Sequence[LoadResult], latency: Latency, percentile: int, limit: float | None
) -> Chart:
    base = []
    head = []
    for result in results:
        for each in result.latencies:
            if each.latency == latency and each.percentile == percentile:
                base.append(_point(result.rate, each.base))
                head.append(_point(result.rate, each.head))
    series: list[Series] = [Level(1000 * limit, name="limit", muted=True)] if limit else []
    series += [
        Line(base, muted=True),
        Line(head),
        Dots(base, name="BASE", muted=True),
        Dots(head, name="HEAD"),
    ]
    return Chart(
        title=f"{latency.capitalize()}, {percentile_name(percentile)}, in ms",
        summary=f"BASE takes {base[-1].text}, and HEAD {head[-1].text}.",
        x=linear_axis([0, *(result.rate for result in results)]),
        x_title="requests a second",
        y=log_axis(y_values(series)),
        series=series,
    )


def _point(rate: float, seconds: float) -> Point:
    return Point(rate, 1000 * seconds, f"{figure(1000 * seconds)} ms at {rate:g} a second")
