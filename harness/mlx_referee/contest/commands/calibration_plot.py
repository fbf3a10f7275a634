"""Lays out the plot that `referee calibrate` writes."""

from collections.abc import Sequence

from mlx_referee.storage.templates import render

TITLE = "The baseline against itself, and the precision that more sessions buy"
_WIDTH, _HEIGHT, _TICKS = 300, 200, 4


def calibration_svg(
    scores: Sequence[float],
    curve: Sequence[tuple[int, float, float]],
    planned: int,
    precision: float,
) -> str:
    """Draw each session's score, and how the interval narrows with more sessions.

    A point of `curve` is a number of sessions, its half-width and its minutes.
    """
    reach = max(1.2 * max(abs(score - 1) for score in scores), 1e-4)
    top = max(2 * precision, 1.1 * curve[1][1])
    most = curve[-1][0]
    shares = [tick / _TICKS for tick in range(_TICKS + 1)]
    return render(
        "calibration.svg",
        {"px": "{:.1f}".format},
        title=TITLE,
        width=_WIDTH,
        height=_HEIGHT,
        dots=[
            (_WIDTH * (index + 0.5) / len(scores), _HEIGHT * (1 - (score - 1) / reach) / 2)
            for index, score in enumerate(scores)
        ],
        score_ticks=[(_HEIGHT * share, f"{reach * (1 - 2 * share):+.1%}") for share in shares],
        line=[
            (_WIDTH * count / most, _HEIGHT * (1 - width / top))
            for count, width, _ in curve
            if width <= top
        ],
        width_ticks=[(_HEIGHT * share, f"±{top * (1 - share):.1%}") for share in shares],
        cost_ticks=[
            (_WIDTH * count / most, count, f"{minutes:.0f} min")
            for count, _, minutes in curve[::-1][:: max(len(curve) // _TICKS, 1)]
        ],
        planned=_WIDTH * planned / most,
        wanted=_HEIGHT * (1 - precision / top),
    )
