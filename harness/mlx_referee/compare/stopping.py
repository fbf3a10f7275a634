"""Says when a model's sessions stop. It goes by the interval's width, never by the result. Pure."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from mlx_referee.compare.conclusion import row_confidence, speedup_over, weight_of_rows
from mlx_referee.formats.comparison import MAX_SESSIONS, Stop
from mlx_referee.formats.timings import Session

LEAST_SESSIONS = 6
QUICK_SESSIONS = 4


@dataclass(frozen=True, kw_only=True)
class StopRule:
    """It has either a fixed count of `sessions`, or a `precision` and `seconds`."""

    sessions: int | None = None
    precision: float | None = None
    """The half-width that `overall` is to have, as a share."""
    seconds: float | None = None
    """For one model, with its checks. Beside a fixed count, it only sizes the work."""
    other_weight: int = 0
    """Of the rows that other models may add to the table, each of which widens the intervals."""

    @property
    def least_sessions(self) -> int:
        return self.sessions or LEAST_SESSIONS

    def reason_to_stop(
        self,
        sessions: Sequence[Session],
        scenarios: Collection[str],
        *,
        has_time: bool,
        load_goes_on: bool = False,
    ) -> Stop | None:
        """`has_time` says whether two more sessions would end within `seconds`.

        A tail needs all the requests that it can get, so no precision stops a load that goes on.
        """
        count = len(sessions)
        if self.precision is None:
            return "count" if count == self.sessions else None
        if count < LEAST_SESSIONS or count % 2:  # each side must start equally often
            return None
        if not load_goes_on:
            if not scenarios:
                return "count"
            share = len(scenarios) / (weight_of_rows(len(scenarios)) + self.other_weight)
            overall = speedup_over(sessions, scenarios, row_confidence(share, "precision"))
            if overall.half_width <= self.precision:
                return "precision"
        if count >= MAX_SESSIONS:
            return "count"
        return None if has_time else "time"
