"""Works out which flags would settle a row whose interval reaches across the limit. Pure.

A run with those flags starts anew, so the work is that of a whole run. `benchmarks.coverage
advice` measures how often it does settle the row.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass

from mlx_referee.compare.conclusion import (
    row_confidence,
    share_in_table,
    slowest_allowed,
    speedup_over,
    timed_names,
)
from mlx_referee.compare.stopping import LEAST_SESSIONS
from mlx_referee.formats.comparison import MAX_SESSIONS, OVERALL, Comparison, ModelRecord, Result
from mlx_referee.stats import t_critical

MOST_MINUTES = 60
"""No longer run is advised, or none over twice the user's own `--time` if that is more."""
_SPARE_ERRORS = 1.3
"""The next estimate falls less than this many standard errors short nine times in ten."""
_ONE_STANDARD_ERROR = 0.68
"""An interval of this confidence is one standard error wide, or more where that is uncertain."""
_WORTHWHILE_NARROWING = 2 / 3
_ADAPTIVE_STOPS = ("precision", "time")


@dataclass(frozen=True, kw_only=True)
class Advice:
    """Flags for another run. It has `sessions`, or else `minutes`, `precision` or both."""

    settles: bool
    """If not, this is the longest run that is advised, and it only narrows the row."""
    half_width: float
    """What the row can expect, as a share."""
    sessions: int | None = None
    minutes: int | None = None
    precision: float | None = None


@dataclass(frozen=True, kw_only=True)
class _Forecast:
    """How a row's interval narrows with the sessions."""

    session_noise: float
    confidence: float

    def standard_error(self, sessions: int) -> float:
        return self.session_noise / math.sqrt(sessions)

    def half_width(self, sessions: int) -> float:
        return t_critical(sessions - 2, self.confidence) * self.standard_error(sessions)

    def resolves(self, distance: float, sessions: int) -> bool:
        spare = _SPARE_ERRORS * self.standard_error(sessions)
        return self.half_width(sessions) + spare <= distance


@dataclass(frozen=True, kw_only=True)
class _RunClock:
    """How a model's time grows with its sessions."""

    limit_seconds: float
    seconds_before_timing: float
    session_seconds: float

    def seconds(self, sessions: int) -> float:
        return self.seconds_before_timing + sessions * self.session_seconds


def advice_for(row: Result, comparison: Comparison) -> Advice | None:
    """Return None if no run of a sensible length would even narrow the row by much."""
    model = next(each for each in comparison.models if each.model == row.model)
    forecast = _forecast(comparison, model, row.scenario)
    clock = _clock(comparison, model)
    counts = _longer_runs(model, clock)
    if not counts or row.ci95 is None:
        return None
    standard_error = forecast.standard_error(len(model.sessions))
    distance = _distance_to_resolve(row, comparison.max_slowdown, standard_error)
    first = bisect_left(counts, True, key=lambda count: forecast.resolves(distance, count))
    settles = first < len(counts)
    sessions = counts[first] if settles else counts[-1]
    half_width = forecast.half_width(sessions)
    low, high = row.ci95
    if not settles and low * math.exp(2 * half_width / _WORTHWHILE_NARROWING) > high:
        return None
    if clock is None or comparison.precision is None or model.stopped_by not in _ADAPTIVE_STOPS:
        return Advice(settles=settles, half_width=half_width, sessions=sessions)
    return Advice(
        settles=settles,
        half_width=half_width,
        minutes=_minutes_for(sessions, model, clock),
        precision=_precision_for(sessions, model, comparison),
    )


def _minutes_for(sessions: int, model: ModelRecord, clock: _RunClock) -> int | None:
    """Return None if the time that was allowed would do."""
    seconds = clock.seconds(sessions)
    if seconds <= clock.limit_seconds and model.stopped_by != "time":
        return None
    return math.ceil(max(seconds, clock.limit_seconds + 1) / 60)


def _precision_for(sessions: int, model: ModelRecord, comparison: Comparison) -> float | None:
    """Whatever stopped this run, the next would stop as soon as `overall` had the precision."""
    asked = comparison.precision or 0
    expected = _forecast(comparison, model, OVERALL).half_width(sessions)
    if expected >= asked and model.stopped_by != "precision":
        return None
    in_proportion = asked * math.sqrt(len(model.sessions) / sessions)
    return _two_figures_down(expected if expected < asked else in_proportion)


def _distance_to_resolve(row: Result, max_slowdown: float, standard_error: float) -> float:
    """Guess how far from the limit the truth lies, in logarithms.

    Most changes leave the speed as it was. So where a row allows that, its estimate counts only as
    far as it is precise, and never for a gain.
    """
    limit = -math.log(slowest_allowed(max_slowdown))
    slowdown = -math.log(row.speedup or 1)
    if row.change == "slower":
        return abs(limit - slowdown)
    if not limit:
        return 0
    weight = limit**2 / (limit**2 + standard_error**2)
    return min(max(limit - weight * slowdown, limit / 2), limit)


def _forecast(comparison: Comparison, model: ModelRecord, name: str) -> _Forecast:
    scenarios = timed_names(model) if name == OVERALL else [name]
    speedup = speedup_over(model.sessions, scenarios, _ONE_STANDARD_ERROR)
    share = share_in_table(len(scenarios), comparison.models)
    return _Forecast(
        session_noise=speedup.estimate.margin * math.sqrt(len(model.sessions)),
        confidence=row_confidence(share, "count" if comparison.precision is None else "precision"),
    )


def _clock(comparison: Comparison, model: ModelRecord) -> _RunClock | None:
    if model.seconds is None or model.seconds_before_timing is None:
        return None
    return _RunClock(
        limit_seconds=comparison.time_limit_seconds or 0,
        seconds_before_timing=model.seconds_before_timing,
        session_seconds=(model.seconds - model.seconds_before_timing) / len(model.sessions),
    )


def _longer_runs(model: ModelRecord, clock: _RunClock | None) -> list[int]:
    """List the even counts of sessions that could be advised."""
    least = max(LEAST_SESSIONS, len(model.sessions) + 1)
    counts = [count for count in range(least, MAX_SESSIONS + 1) if count % 2 == 0]
    if clock is None:
        return counts
    most_seconds = max(60 * MOST_MINUTES, 2 * clock.limit_seconds)
    return [count for count in counts if clock.seconds(count) <= most_seconds]


def _two_figures_down(value: float) -> float:
    if value <= 0:
        return 0
    step = 10.0 ** (math.floor(math.log10(value)) - 1)
    return math.floor(value / step) * step
