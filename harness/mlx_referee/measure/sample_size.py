"""What a runner's noise means for a run: its precision, and what a better one costs. Pure."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, variance

from mlx_referee.formats.settings import MAX_SESSIONS
from mlx_referee.stats import t_critical

_POWER = NormalDist().inv_cdf(0.8)
_ASSURANCE = NormalDist().inv_cdf(0.9)


@dataclass(frozen=True)
class SessionNoise:
    """From an even number of sessions of the baseline against itself, started by turns."""

    scores: Sequence[float]
    session_seconds: float
    shards: int = 1
    """With several machines, the interval has one degree of freedom less than there are of them."""

    @property
    def spread(self) -> float:
        """The standard deviation of a session's log score, among those that one side started."""
        logs = [math.log(score) for score in self.scores]
        return math.sqrt((variance(logs[::2]) + variance(logs[1::2])) / 2)

    def half_width(self, sessions: int) -> float:
        """Return what a run's 95% half-width stays under, nine times in ten.

        That allows for luck in the run's own spread, and in the one measured here.
        """
        doubt = math.sqrt(1 / (2 * self._degrees(sessions)) + 1 / (2 * (len(self.scores) - 2)))
        error = self.spread * math.exp(_ASSURANCE * doubt) / math.sqrt(sessions)
        return math.sinh(t_critical(self._degrees(sessions)) * error)

    def detectable(self, sessions: int) -> float:
        """Return the smallest speedup that a run calls faster, four times in five."""
        return math.expm1(
            (t_critical(self._degrees(sessions)) + _POWER) * self.spread / math.sqrt(sessions)
        )

    def sessions_for(self, half_width: float) -> int | None:
        """Return the fewest sessions that reach it: an even number, for both sides to start."""
        counts = range(max(4, self.shards + self.shards % 2), MAX_SESSIONS + 1, 2)
        at = bisect_left(counts, True, key=lambda count: self.half_width(count) <= half_width)
        return counts[at] if at < len(counts) else None

    def minutes(self, sessions: int) -> float:
        return math.ceil(sessions / self.shards) * self.session_seconds / 60

    def _degrees(self, sessions: int) -> int:
        return min(self.shards, sessions) - 1 if self.shards > 1 else sessions - 2


@dataclass(frozen=True)
class TimedPart:
    """A phase or a scenario, as it was timed: `count` units of it took `seconds` in a session."""

    name: str
    weight: float
    speedups: Sequence[float]
    seconds: float
    setting: str
    count: int
    most: int
    """The largest value that its setting may have."""

    @property
    def spread(self) -> float:
        return SessionNoise(self.speedups, self.seconds).spread


MOST_GROWTH = 16


def balanced_counts(parts: Sequence[TimedPart]) -> list[int]:
    """Lengthen the parts that are too short for their noise, so that none of them sets the error.

    For a given time, the score's error is least when each part's seconds are in proportion to its
    weight, its spread and the root of its seconds now. No part is made shorter.
    """
    needs = [part.weight * part.spread / math.sqrt(part.seconds) for part in parts]
    longest = max(parts, key=lambda part: part.seconds)
    need_of_the_longest = needs[parts.index(longest)]
    counts = []
    for part, need in zip(parts, needs, strict=True):
        growth = need / need_of_the_longest if need_of_the_longest else 1
        growth = min(max(growth, 1), MOST_GROWTH)
        counts.append(min(round(part.count * growth), part.most))
    return counts
