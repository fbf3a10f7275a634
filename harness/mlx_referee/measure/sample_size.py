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
class Noise:
    """From an even number of sessions of the baseline against itself, started by turns."""

    scores: Sequence[float]
    session_seconds: float

    @property
    def spread(self) -> float:
        """The standard deviation of a session's log score, among those that one side started."""
        logs = [math.log(score) for score in self.scores]
        return math.sqrt((variance(logs[::2]) + variance(logs[1::2])) / 2)

    def half_width(self, sessions: int) -> float:
        """Return what a run's 95% half-width stays under, nine times in ten.

        That allows for luck in the run's own spread, and in the one measured here.
        """
        doubt = math.sqrt(1 / (2 * (sessions - 2)) + 1 / (2 * (len(self.scores) - 2)))
        error = self.spread * math.exp(_ASSURANCE * doubt) / math.sqrt(sessions)
        return math.sinh(t_critical(sessions - 2) * error)

    def detectable(self, sessions: int) -> float:
        """The smallest speedup that a run calls faster, four times in five."""
        return math.expm1((t_critical(sessions - 2) + _POWER) * self.spread / math.sqrt(sessions))

    def sessions_for(self, half_width: float) -> int | None:
        """Return the fewest sessions that reach it: an even number, for both sides to start."""
        counts = range(4, MAX_SESSIONS + 1, 2)
        at = bisect_left(counts, True, key=lambda count: self.half_width(count) <= half_width)
        return counts[at] if at < len(counts) else None

    def minutes(self, sessions: int) -> float:
        return sessions * self.session_seconds / 60
