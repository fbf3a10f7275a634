"""Waits, before a session is timed, for a machine that is slow or hot."""

import math
from collections.abc import Callable
from time import monotonic, sleep
from typing import TYPE_CHECKING

from mlx_referee.formats.timings import Settling
from mlx_referee.stats import significant

if TYPE_CHECKING:
    from mlx_referee.isolation.devices import DeviceWatch

DRIFT = 1.15
"""A baseline that warms up this much slower than it usually does shows an unsteady machine."""
PAUSE_SECONDS = 2.0
PATIENCE = 0.25
"""A slow baseline alone, with no word from the device, may add this share to the run's time."""
_STEADY = Settling(waited_seconds=0, slow=False, throttled=False)


class Settler:
    """Knows the baseline's usual pace. Nothing that is timed has a say in a wait."""

    def __init__(self, watch: "DeviceWatch | None", most_seconds: float) -> None:
        """A measurement waits for at most `most_seconds` in all."""
        self._watch = watch
        self._most_seconds = most_seconds
        self._began = monotonic()
        self._waited_before = 0.0
        self._paces: list[float] = []
        self._found = _STEADY

    def settle(self, warm_up: Callable[[], float | None]) -> None:
        """Warm up, and while the machine is slow or hot, pause and warm up again.

        `warm_up` returns the baseline's seconds for a decode step, if the baseline is there.
        """
        usual = self._usual_pace()
        pace = warm_up()
        if pace:
            self._paces.append(pace)
        wait_began = monotonic()
        waited = 0.0
        while True:
            slow = pace is not None and pace > DRIFT * usual
            throttled = self._watch is not None and self._watch.throttling()
            if not (slow or throttled) or not self._may_pause(waited, throttled):
                break
            sleep(PAUSE_SECONDS)
            pace = warm_up()
            waited = monotonic() - wait_began
        self._waited_before += waited
        self._found = Settling(
            waited_seconds=significant(self._found.waited_seconds + waited, 2),
            slow=self._found.slow or slow,
            throttled=self._found.throttled or throttled,
        )

    def take_record(self) -> Settling:
        """Return what `settle` has found since the last session."""
        found = self._found
        self._found = _STEADY
        return found

    def _usual_pace(self) -> float:
        """On a busy host, paces jump between a fast and a slow kind. Both of them are usual."""
        if len(self._paces) < 2:
            return math.inf
        return sorted(self._paces)[len(self._paces) * 3 // 4]

    def _may_pause(self, waited: float, throttled: bool) -> bool:
        limit = self._most_seconds
        if not throttled:
            limit = min(limit, PATIENCE * (monotonic() - self._began))
        return self._waited_before + waited + PAUSE_SECONDS <= limit
