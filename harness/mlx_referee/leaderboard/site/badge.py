"""The current season's record, as an image for a README."""

from mlx_referee.leaderboard.standings import Season
from mlx_referee.storage.templates import render

_CHARACTER_PIXELS, _PADDING = 6.4, 12


def badge(challenge: str, season: Season | None, unit: str) -> str:
    measure = season.holder.measure if season and season.holder else None
    texts = (f"{challenge} record", f"{measure.value:.3f}{unit}" if measure else "none yet")
    # No font is at hand to measure, so the image makes each text fit the width that is guessed.
    left, right = (round(len(text) * _CHARACTER_PIXELS) + _PADDING for text in texts)
    return render(
        "site/badge.svg", {}, texts=texts, left=left, right=right, pad=_PADDING, held=bool(measure)
    )
