"""How long the requests under load are, and how many of them a session has. Pure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from mlx_referee.compare.load.schedules import REQUESTS_TO_READ
from mlx_referee.compare.stopping import StopRule
from mlx_referee.compare.workloads import ScenarioWork, SidePace
from mlx_referee.formats.comparison import Lengths
from mlx_referee.formats.load import HIGHEST_RATE, MAX_SCHEDULED, LoadLimits, load_name
from mlx_referee.formats.timings import Session
from mlx_referee.stats import significant

SIZES = (
    Lengths(prompt=128, reply=64),
    Lengths(prompt=64, reply=32),
    Lengths(prompt=32, reply=16),
    Lengths(prompt=16, reply=8),
    Lengths(prompt=16, reply=4),
)
"""They are far apart, so that a rate or a limit tends to mean the same in the next run."""
SHARE_OF_CAPACITY = 0.5
SHARE_OF_TIME = 0.5
"""What the load gets of a session that also has other scenarios."""
LEAST_REQUESTS = 4
WANTED_REQUESTS = 8
WANTED_SECONDS = 20.0
"""For one rate's schedule on both sides. A queue needs time to form, so sessions are long."""
ENOUGH_REQUESTS = 8000
"""For a model. compare.json holds the latencies of each."""
_LONGEST_SECONDS = 100.0
"""For one rate's schedule on both sides. A call that takes much longer is taken to hang."""
_SLOWEST_RATE = 0.001
_FOR_THE_LAST_REPLIES = 1.25


@dataclass(frozen=True, kw_only=True)
class LoadWork:
    """What was asked for. With no `rates`, there is one, at a share of BASE's capacity."""

    rates: Sequence[float] = ()
    limits: LoadLimits = field(default_factory=LoadLimits)
    lengths: Lengths | None = None
    """If the requests are to be as long as in an earlier measurement."""

    @property
    def rate_count(self) -> int:
        return len(self.rates) or 1


def usual_rate(capacity: float) -> float:
    return min(max(significant(SHARE_OF_CAPACITY * capacity, 2), _SLOWEST_RATE), HIGHEST_RATE)


def at_rate(rate: float, lengths: Lengths) -> ScenarioWork:
    """Its one turn has as many requests as are read afterwards. A schedule has more like them."""
    turns = ((lengths,) * REQUESTS_TO_READ,)
    return ScenarioWork(name=load_name(rate), kind="batch", turns=turns, rate=rate)


def seconds_alone(lengths: Lengths, pace: SidePace) -> float:
    return pace.prefill(lengths.prompt) + pace.step_seconds * lengths.reply


def longest_within(seconds: float, base: SidePace, context: int) -> Lengths:
    """Size the requests for a schedule of so many seconds on both sides.

    It goes by BASE alone, or a slow HEAD would get shorter requests, and so keep the limits.
    """
    for lengths in SIZES:
        needed = 2 * WANTED_REQUESTS * seconds_alone(lengths, base) / SHARE_OF_CAPACITY
        if needed <= seconds and lengths.prompt + lengths.reply <= context:
            return lengths
    return SIZES[-1]


@dataclass(frozen=True, kw_only=True)
class LoadPacing:
    """Every rate gets the same number of requests, so that the tails of a curve are alike."""

    rates: Sequence[float]
    request_seconds: Sequence[float]
    """For each rate, what one more request adds to its schedule on both sides together."""

    @classmethod
    def estimated(cls, rates: Sequence[float], capacities: Sequence[float]) -> "LoadPacing":
        seconds = [
            _FOR_THE_LAST_REPLIES * sum(1 / min(rate, capacity) for capacity in capacities)
            for rate in rates
        ]
        return cls(rates=rates, request_seconds=seconds)

    def after(self, sessions: Sequence[Session]) -> "LoadPacing":
        """Go by what has been measured, as soon as there is any."""
        by_rate = zip(*(each.loads for each in sessions if each.loads), strict=True)
        seconds = [
            sum(run.seconds for run in runs) / sum(run.requests for run in runs) for runs in by_rate
        ]
        return LoadPacing(rates=self.rates, request_seconds=seconds or self.request_seconds)

    @property
    def least_seconds(self) -> float:
        return LEAST_REQUESTS * sum(self.request_seconds)

    def wanted_seconds(self, stop: StopRule) -> float:
        """Say how much of a session the load is to have, if the time allows."""
        seconds = sum(self.request_seconds)
        requests = max(WANTED_SECONDS * len(self.rates) / seconds, WANTED_REQUESTS)
        return min(requests, self._most_requests(stop)) * seconds

    def requests_within(self, seconds: float, stop: StopRule) -> int:
        fitting = math.floor(seconds / sum(self.request_seconds))
        return max(min(fitting, self._most_requests(stop)), LEAST_REQUESTS)

    def seconds_for(self, requests: int) -> float:
        return requests * sum(self.request_seconds)

    def _most_requests(self, stop: StopRule) -> int:
        for_the_file = ENOUGH_REQUESTS / (len(self.rates) * stop.least_sessions)
        for_the_time = _LONGEST_SECONDS / max(self.request_seconds)
        return max(math.floor(min(MAX_SCHEDULED, for_the_file, for_the_time)), LEAST_REQUESTS)


def has_enough(sessions: Sequence[Session]) -> bool:
    """Say whether later sessions are to go without load. Each side must start equally often."""
    loaded = [session for session in sessions if session.loads]
    requests = sum(run.requests for session in loaded for run in session.loads)
    return requests >= ENOUGH_REQUESTS and len(loaded) % 2 == 0
