"""What differs between kinds of challenge. Everything else is one pipeline."""

from typing import Any

from mlx_referee.contest.tracks.draft import DraftTrack
from mlx_referee.contest.tracks.generate import GenerateTrack
from mlx_referee.contest.tracks.runtimes.track import TimedTrack
from mlx_referee.contest.tracks.speed import SpeedTrack
from mlx_referee.contest.tracks.track import Track
from mlx_referee.errors import UsageError
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.score import Score
from mlx_referee.formats.types import TrackName

_TRACKS: dict[TrackName, Track[Any, Any]] = {
    "speed": SpeedTrack(),
    "generate": GenerateTrack(),
    "draft": DraftTrack(),
}


def track_of(document: Challenge | Score) -> Track[Any, Any]:
    return _TRACKS[document.track]


def timed_track(challenge: Challenge, command: str) -> TimedTrack[Any, Any]:
    """Return the track for a command that needs a runtime, or refuse the command."""
    track = track_of(challenge)
    if not isinstance(track, TimedTrack):
        raise UsageError(f"`referee {command}` is for the speed track and the generate track.")
    return track
