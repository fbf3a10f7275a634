"""What differs between kinds of challenge. Everything else is one pipeline."""

from typing import Any

from mlx_referee.contest.tracks.draft import DraftTrack
from mlx_referee.contest.tracks.generate import GenerateTrack
from mlx_referee.contest.tracks.speed import SpeedTrack
from mlx_referee.contest.tracks.track import TimedTrack, Track
from mlx_referee.errors import UsageError
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.score import Score

_TIMED: dict[str, TimedTrack[Any, Any]] = {"speed": SpeedTrack(), "generate": GenerateTrack()}
_ALL: dict[str, Track[Any, Any]] = {**_TIMED, "draft": DraftTrack()}


def track_of(document: Challenge | Score) -> Track[Any, Any]:
    return _ALL[document.track]


def timed_track(challenge: Challenge, command: str) -> TimedTrack[Any, Any]:
    if challenge.track not in _TIMED:
        raise UsageError(f"`referee {command}` is for the speed track and the generate track.")
    return _TIMED[challenge.track]
