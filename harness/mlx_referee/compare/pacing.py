"""Shares a model's time out among its sessions, and a session's among its scenarios. Pure."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from mlx_referee.compare.stopping import LEAST_SESSIONS, StopRule

TIMED_SHARE = 0.73
"""Fresh workers differ, so many short sessions are best. There are as many as leave this much of a
model's time on the clock."""
MOST_OVER_OVERHEAD = 7
LEAST_OVER_OVERHEAD = 3.75
"""Whatever that comes to, a session is timed for between so many times its overhead."""
WANTED_SESSIONS = 10
"""Fewer make a t interval much wider. To have that many, they may be the shortest of those."""
LEAST_SECONDS = 2.0
ENOUGH_SESSIONS = 120
"""Time for more than these goes into longer sessions, and so into deeper contexts."""
MOST_GOES = 64


@dataclass(frozen=True, kw_only=True)
class Outlook:
    """The sessions that are still to come."""

    stop: StopRule
    done: int
    seconds_left: float
    """It is infinite if there is no limit."""
    overhead_seconds: float
    """What a session takes in which no side is on the clock."""
    timed_so_far: float = 0.0
    wanted_seconds: float = 0.0
    """No session is timed for less, unless there would then be too few."""

    @property
    def sessions_left(self) -> int:
        if self.stop.sessions is not None:
            return self.stop.sessions - self.done
        usual = self._even_total(self._usual_seconds)
        short = self._even_total(max(LEAST_OVER_OVERHEAD * self.overhead_seconds, self._least))
        total = max(usual, min(short, WANTED_SESSIONS), LEAST_SESSIONS, self.done + self.done % 2)
        return total - self.done

    @property
    def share_done(self) -> float:
        return self.done / (self.done + self.sessions_left)

    @property
    def timed_seconds(self) -> float:
        """For the next session, on both sides together."""
        filling = self.seconds_left / max(self.sessions_left, 1) - self.overhead_seconds
        return max(self._usual_seconds if math.isinf(filling) else filling, 0)

    @property
    def _least(self) -> float:
        return max(LEAST_SECONDS, self.wanted_seconds)

    @property
    def _usual_seconds(self) -> float:
        spread_out = (self.stop.seconds or 0) / ENOUGH_SESSIONS
        return max(self._over_overhead * self.overhead_seconds, self._least, spread_out)

    @property
    def _over_overhead(self) -> float:
        to_time = TIMED_SHARE * (self.stop.seconds or 0) - self.timed_so_far
        for_overhead = self.seconds_left - to_time
        if not 0 < for_overhead < math.inf:
            return MOST_OVER_OVERHEAD
        return min(max(to_time / for_overhead, LEAST_OVER_OVERHEAD), MOST_OVER_OVERHEAD)

    def _even_total(self, timed_seconds: float) -> int:
        fitting = self.seconds_left / (timed_seconds + self.overhead_seconds)
        return 2 * round((self.done + fitting) / 2)


def goes_within(seconds: float, go_seconds: Mapping[str, float]) -> dict[str, int]:
    """Give each scenario one go, and then more to whichever has had the least time."""
    goes = dict.fromkeys(go_seconds, 1)
    left = seconds - sum(go_seconds.values())
    while fitting := [name for name in goes if go_seconds[name] <= left and goes[name] < MOST_GOES]:
        name = min(fitting, key=lambda each: (goes[each] + 1) * go_seconds[each])
        goes[name] += 1
        left -= go_seconds[name]
    return goes
