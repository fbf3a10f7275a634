"""Runs comparisons on simulated timings: one at a time with the referee's code, or many at once.

The referee's code takes tens of milliseconds for one, which is too slow to measure a share to a
fraction of a percent. So `run_many` does the same arithmetic on arrays, and `agrees` holds it to
`run_one`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlx_referee.compare.conclusion import conclude, row_confidence, weight_of_rows
from mlx_referee.compare.stopping import LEAST_SESSIONS, StopRule
from mlx_referee.formats.comparison import (
    MAX_SESSIONS,
    ComparedSide,
    Comparison,
    ModelRecord,
    Planned,
    Stop,
)
from mlx_referee.formats.timings import Counters, ScenarioRun, Session, WorkerRun
from mlx_referee.formats.types import SIDES
from mlx_referee.stats import t_critical

SCENARIOS = ("batch", "chat", "deep", "long", "turns")
MAX_SLOWDOWN = 0.01
SECONDS_BEFORE_TIMING = 40.0
Logs = NDArray[np.float64]
"""Logarithms of speedups, by run, session and scenario. One run's lack the first axis."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    precision: float
    sessions: int
    """The even number that the time allows."""
    session_seconds: float = 8.0

    def seconds(self, sessions: int) -> float:
        return SECONDS_BEFORE_TIMING + sessions * self.session_seconds


class Intervals(NamedTuple):
    """The tables at the stop, in logarithms, by run and row."""

    low: NDArray[np.float64]
    high: NDArray[np.float64]
    sessions: NDArray[np.int64]

    def share_that_hold(self, truth: float) -> float:
        """A table holds the truth only if every row of it does."""
        return float(((self.low <= truth) & (truth <= self.high)).all(axis=1).mean())


def run_one(logs: Logs, limits: Limits) -> Comparison:
    names = SCENARIOS[: logs.shape[1]]
    rule = StopRule(precision=limits.precision, seconds=limits.seconds(limits.sessions))
    sessions: list[Session] = []
    stop = None
    while stop is None:
        sessions.append(_session(len(sessions), names, logs[len(sessions)]))
        stop = rule.reason_to_stop(sessions, names, has_time=len(sessions) < limits.sessions)
    record = ModelRecord(
        model="simulated",
        scenarios=tuple(
            Planned(name=name, shape="", sweep_tokens=None, skipped=None) for name in names
        ),
        sessions=tuple(sessions),
        stopped_by=stop,
        seconds=limits.seconds(len(sessions)),
        seconds_before_timing=SECONDS_BEFORE_TIMING,
    )
    side = ComparedSide(given="simulated", commit=None, engine="none")
    comparison = Comparison(
        created="2026-01-01T00:00:00Z",
        base=side,
        head=side,
        max_slowdown=MAX_SLOWDOWN,
        quick=False,
        precision=rule.precision,
        time_limit_seconds=rule.seconds,
        models=(record,),
    )
    return conclude(comparison)


def _session(index: int, names: Sequence[str], logs: Logs) -> Session:
    return Session(
        first=SIDES[index % 2],
        schedule="interleaved",
        baseline=_worker_run(names, np.exp(logs).tolist()),
        candidate=_worker_run(names, [1.0] * len(names)),
    )


def _worker_run(names: Sequence[str], times: Sequence[float]) -> WorkerRun:
    scenarios = [
        ScenarioRun(
            name=name,
            requests=1,
            output_tokens=1,
            seconds=seconds,
            first_token_seconds=seconds,
            between_tokens_p50_seconds=seconds,
            between_tokens_p99_seconds=seconds,
            peak_ram_gb=0,
        )
        for name, seconds in zip(names, times, strict=True)
    ]
    return WorkerRun(
        load_seconds=None,
        warm_up_seconds=None,
        peak_ram_gb=0,
        counters=Counters(),
        requests=(),
        scenarios=tuple(scenarios),
    )


class Looks(NamedTuple):
    """Each row after each even count of sessions, by run, count and row. `overall` comes last."""

    counts: NDArray[np.int64]
    means: NDArray[np.float64]
    standard_errors: NDArray[np.float64]


def looks_at(logs: Logs) -> Looks:
    if logs.shape[2] > 1:
        logs = np.concatenate([logs, logs.mean(axis=2, keepdims=True)], axis=2)
    counts = np.arange(LEAST_SESSIONS, logs.shape[1] + 1, 2)
    pairs = (counts // 2)[:, None]
    means = np.zeros((len(logs), len(counts), logs.shape[2]))
    variances = np.zeros_like(means)
    for one_order in (logs[:, 0::2], logs[:, 1::2]):
        sums = one_order.cumsum(axis=1)[:, -len(counts) :]
        squares = (one_order**2).cumsum(axis=1)[:, -len(counts) :]
        means += sums / pairs / 2
        variances += (squares - sums**2 / pairs) / (pairs - 1) / 2
    return Looks(counts, means, np.sqrt(variances / counts[:, None]))


def run_many(looks: Looks, limits: Limits, *, with_allowance: bool = True) -> Intervals:
    """With no allowance, it stops on the width of the plain interval, and reports that."""
    counts = looks.counts[looks.counts <= min(limits.sessions, MAX_SESSIONS)]
    scenarios = max(looks.means.shape[2] - 1, 1)
    shares = np.ones(looks.means.shape[2]) / weight_of_rows(scenarios)
    shares[-1] *= scenarios

    def critical(stopped_by: Stop | None) -> NDArray[np.float64]:
        """Give it by count and row."""
        levels = [row_confidence(share, stopped_by) for share in shares]
        return np.array([[t_critical(int(count) - 2, each) for each in levels] for count in counts])

    last_reason: Stop = "count" if limits.sessions >= MAX_SESSIONS else "time"
    plain = critical(last_reason if with_allowance else None)
    allowing = critical("precision") if with_allowance else plain
    half_widths = np.sinh(allowing[:, -1] * looks.standard_errors[:, : len(counts), -1])
    is_precise = half_widths <= limits.precision
    stopped_by_precision = is_precise.any(axis=1)
    last = np.where(stopped_by_precision, is_precise.argmax(axis=1), len(counts) - 1)
    runs = np.arange(len(last))
    multiples = np.where(np.expand_dims(stopped_by_precision, 1), allowing[last], plain[last])
    margins = multiples * looks.standard_errors[runs, last]
    means = looks.means[runs, last]
    return Intervals(low=means - margins, high=means + margins, sessions=counts[last])


def agrees(comparison: Comparison, intervals: Intervals, run: int) -> bool:
    """Say whether the referee's code stopped where the arrays did, with the same table."""
    ends = np.log([row.ci95 or () for row in (*comparison.results, *comparison.overall)])
    expected = np.stack([intervals.low[run], intervals.high[run]], axis=1)
    same_stop = len(comparison.models[0].sessions) == intervals.sessions[run]
    return bool(same_stop and np.allclose(ends, expected, rtol=0, atol=1e-9))
