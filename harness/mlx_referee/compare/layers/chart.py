"""Plots the error that each layer adds, beside rounding. Pure."""

from collections.abc import Sequence

from mlx_referee.formats.divergence import AddedError
from mlx_referee.publish.charts.axes import Axis, Tick, log_axis, round_step
from mlx_referee.publish.charts.drawing import Chart
from mlx_referee.publish.charts.series import Dots, Line, Point, y_values

_LEAST = 1e-8
"""A logarithmic axis has no zero, and float32 has nothing finer."""
_MOST_TICKS = 5


def layer_chart(layers: Sequence[AddedError], summary: str) -> Chart:
    """`layers` begin with the embedding, which is drawn before layer 0."""
    errors = []
    rounding = []
    limits = []
    for x, each in enumerate(layers, start=-1):
        errors.append(Point(x, max(each.error, _LEAST), f"{_label(each)}: {each.error:.2g}"))
        rounding.append(Point(x, max(each.rounding, _LEAST)))
        limits.append(Point(x, max(each.limit, _LEAST)))
    series = [
        Line(limits, name="limit", muted=True),
        Dots(rounding, name="rounding", muted=True),
        Dots(errors, name="HEAD"),
    ]
    return Chart(
        title="The error that each layer adds",
        summary=summary,
        x=_layer_axis(len(layers) - 2),
        x_title="layer",
        y=log_axis(y_values(series)),
        series=series,
    )


def _label(added: AddedError) -> str:
    if added.layer is not None:
        return f"layer {added.layer}"
    return "in" if added.module == "embedding" else "out"


def _layer_axis(count: int) -> Axis:
    step = max(1, round(round_step(max(count, 1) / _MOST_TICKS)))
    numbers = range(0, count, step)
    if step > 1:  # the two ends need the room
        numbers = range(step, count - step // 2, step)
    ticks = [Tick(-1, "in"), *(Tick(number, str(number)) for number in numbers), Tick(count, "out")]
    return Axis(-1.5, max(count, 0) + 0.5, ticks)
