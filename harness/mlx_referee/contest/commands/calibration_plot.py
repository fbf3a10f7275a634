"""The charts that `referee calibrate` writes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mlx_referee.publish.charts.axes import Axis, Tick, count_axis, linear_axis, round_step
from mlx_referee.publish.charts.drawing import Chart, ChartRow, svg_file
from mlx_referee.publish.charts.series import Dots, Labels, Level, Line, Point

TITLE = "The baseline against itself, and the precision that more sessions buy"


class RunForecast(NamedTuple):
    """How precise a run with this many sessions would be, and how long it would take."""

    sessions: int
    half_width: float
    minutes: float


def calibration_svg(
    scores: Sequence[float],
    curve: Sequence[tuple[int, float, float]],
    planned: int,
    precision: float,
) -> str:
    """Draw each session's score, and how the interval narrows with more sessions.

    `curve` has the fields of a `RunForecast` for each even number of sessions, from 4 up.
    """
    forecasts = [RunForecast._make(row) for row in curve]
    charts = [_score_chart(scores), _precision_chart(forecasts, planned, precision)]
    return svg_file(TITLE, [ChartRow(charts)])


def _score_chart(scores: Sequence[float]) -> Chart:
    percents = [100 * (score - 1) for score in scores]
    reach = max(0.01, *(abs(percent) for percent in percents))
    return Chart(
        title="Each session's score, from 1",
        summary=f"The sessions' scores lie within {reach:.2f}% of 1.",
        x=count_axis(len(scores)),
        x_title="sessions, in order",
        y=linear_axis([-reach, reach], unit="%", signed=True),
        series=[
            Level(0, muted=True),
            Dots([Point(number, percent) for number, percent in enumerate(percents, start=1)]),
        ],
    )


def _precision_chart(forecasts: Sequence[RunForecast], planned: int, precision: float) -> Chart:
    wanted = 100 * precision
    curve = [Point(forecast.sessions, 100 * forecast.half_width) for forecast in forecasts]
    # The fewest sessions give an interval so wide that it would flatten the rest of the curve.
    y = linear_axis([0, 2 * wanted, curve[1].y], prefix="±", unit="%")
    last = forecasts[-1]
    return Chart(
        title="A run's half-width, by its sessions",
        summary=f"With {last.sessions} sessions, a run's half-width is {last.half_width:.2%}.",
        x=_sessions_axis(forecasts),
        y=y,
        series=[
            Level(wanted, muted=True),
            Line([Point(planned, y.low), Point(planned, y.high)], muted=True),
            Line([point for point in curve if point.y <= y.high]),
            Labels([Point(0, wanted, "wanted"), Point(planned, y.high, "planned")]),
        ],
    )


def _sessions_axis(forecasts: Sequence[RunForecast]) -> Axis:
    """Label up to five round, even numbers of sessions, each with the time that it takes."""
    most = forecasts[-1].sessions
    step = 2 * math.ceil(round_step(most / 10))
    ticks = [
        Tick(forecast.sessions, str(forecast.sessions), note=f"{forecast.minutes:.0f} min")
        for forecast in forecasts
        if forecast.sessions % step == 0
    ]
    return Axis(0, most, ticks)
