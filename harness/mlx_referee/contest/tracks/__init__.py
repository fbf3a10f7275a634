"""What differs between kinds of challenge. Everything else is one pipeline."""

from typing import Any

from mlx_referee.contest.tracks.draft import DraftTrack
from mlx_referee.contest.tracks.speed import SpeedTrack
from mlx_referee.contest.tracks.track import Track
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.conversations import DraftGolden
from mlx_referee.formats.golden import Golden
from mlx_referee.formats.private import Bundle, DraftBundle
from mlx_referee.formats.score import Score

_SPEED: Track[Golden, Bundle] = SpeedTrack()
_DRAFT: Track[DraftGolden, DraftBundle] = DraftTrack()


def track_of(document: Challenge | Score) -> Track[Any, Any]:
    return _SPEED if document.track == "speed" else _DRAFT
