"""What differs between kinds of challenge. Everything else is one pipeline."""

from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.score import Score
from mlx_referee.tracks.speed import SpeedTrack
from mlx_referee.tracks.track import Track

_TRACKS: dict[str, Track] = {"speed": SpeedTrack()}


def track_of(document: Challenge | Score) -> Track:
    return _TRACKS[document.track]
