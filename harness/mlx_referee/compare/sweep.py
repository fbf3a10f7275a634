"""A comparison's sweep over the prompt's length, and its charts."""

from dataclasses import dataclass

from mlx_referee.formats.comparison import Comparison, ModelRecord
from mlx_referee.publish.charts.axes import log_axis, size_axis
from mlx_referee.publish.charts.drawing import Chart, ChartRow
from mlx_referee.publish.charts.series import Dots, Extent, Intervals, Level, Line, Point, y_values

TITLE = "The speedup and the time to the first token, by the length of the prompt"
_X_TITLE = "tokens in the prompt"


@dataclass(frozen=True, kw_only=True)
class SweptLength:
    """What was measured at one length of the prompt."""

    tokens: int
    speedup: float
    low: float
    high: float
    base_first_token_seconds: float
    head_first_token_seconds: float


@dataclass(frozen=True)
class ModelSweep:
    model: str
    lengths: list[SweptLength]
    """In the order of the report's table."""


def sweeps(comparison: Comparison) -> list[ModelSweep]:
    """List the sweep of each model that has one."""
    return [
        ModelSweep(record.model, lengths)
        for record in comparison.models
        if (lengths := _swept_lengths(comparison, record))
    ]


def _swept_lengths(comparison: Comparison, record: ModelRecord) -> list[SweptLength]:
    tokens_by_scenario = {scenario.name: scenario.sweep_tokens for scenario in record.scenarios}
    lengths = []
    for result in comparison.results:
        tokens = tokens_by_scenario.get(result.scenario)
        if result.model != record.model or not tokens:
            continue
        if result.speedup and result.ci95 and result.base and result.head:
            low, high = result.ci95
            length = SweptLength(
                tokens=tokens,
                speedup=result.speedup,
                low=low,
                high=high,
                base_first_token_seconds=result.base.first_token_seconds,
                head_first_token_seconds=result.head.first_token_seconds,
            )
            lengths.append(length)
    return lengths


def sweep_charts(comparison: Comparison) -> list[ChartRow]:
    """Chart each model's speedup and time to the first token, against the prompt's length."""
    rows = []
    for sweep in sweeps(comparison):
        lengths = sorted(sweep.lengths, key=lambda length: length.tokens)
        charts = [_speedup_chart(lengths), _first_token_chart(lengths)]
        rows.append(ChartRow(charts, heading=sweep.model))
    return rows


def _speedup_chart(lengths: list[SweptLength]) -> Chart:
    # An interval of a few sessions can be far wider than anything that is worth plotting.
    shown = [0.99, 1.01]
    for length in lengths:
        shown.append(max(length.low, length.speedup / 2))
        shown.append(min(length.high, length.speedup * 2))
    speedups = ", ".join(f"{length.speedup:.3f} at {length.tokens:,} tokens" for length in lengths)
    return Chart(
        title="Speedup, with its interval",
        summary=f"The speedup is {speedups}.",
        x=size_axis(length.tokens for length in lengths),
        x_title=_X_TITLE,
        y=log_axis(shown),
        series=[
            Level(1, muted=True),
            Intervals([Extent(length.tokens, length.low, length.high) for length in lengths]),
            Dots([Point(length.tokens, length.speedup) for length in lengths]),
        ],
    )


def _first_token_chart(lengths: list[SweptLength]) -> Chart:
    base = [Point(length.tokens, length.base_first_token_seconds) for length in lengths]
    head = [Point(length.tokens, length.head_first_token_seconds) for length in lengths]
    series = [
        Line(base, muted=True),
        Line(head),
        Dots(base, name="BASE", muted=True),
        Dots(head, name="HEAD"),
    ]
    longest = lengths[-1]
    return Chart(
        title="Seconds to the first token",
        summary=(
            f"At {longest.tokens:,} tokens, BASE takes {longest.base_first_token_seconds:.3g}"
            f" seconds and HEAD {longest.head_first_token_seconds:.3g}."
        ),
        x=size_axis(length.tokens for length in lengths),
        x_title=_X_TITLE,
        y=log_axis(y_values(series)),
        series=series,
    )
