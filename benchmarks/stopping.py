"""What a comparison's rule for stopping does to its intervals. `benchmarks.coverage` runs these."""

import math
from itertools import product
from typing import NamedTuple

import numpy as np

from benchmarks.bench import at_least, at_most
from benchmarks.noise_worlds import ONE_SIDED_NOISES, PAIRED_NOISES, SessionNoise, normal
from benchmarks.simulated_comparisons import (
    MAX_SLOWDOWN,
    SECONDS_BEFORE_TIMING,
    Intervals,
    Limits,
    Logs,
    agrees,
    looks_at,
    run_many,
    run_one,
)
from mlx_referee.compare.advice import Advice, advice_for
from mlx_referee.formats.comparison import MAX_SESSIONS

SEED = 2027
RUNS = 10_000
ADVICE_RUNS = 150
PRECISION = 0.01
NOISE_TO_PRECISION = (0.5, 1, 1.5, 2, 3, 6)
"""The standard deviation of `overall` in one session, over the precision."""
SESSIONS_IN_TIME = (6, 12, 30, MAX_SESSIONS)
LIMIT = -math.log1p(MAX_SLOWDOWN)


class Table(NamedTuple):
    scenarios: int
    shared: float
    """The share of a scenario's variance that all have in common, as one process did them all."""


USUAL_TABLE = Table(scenarios=4, shared=0.5)
TABLES = {"1 row": Table(1, 0), "5 rows": USUAL_TABLE, "6 independent rows": Table(5, 0)}


def draw(
    noise: SessionNoise, table: Table, runs: int, sessions: int, random: np.random.Generator
) -> Logs:
    """Scale the noise so that `overall` has a standard deviation of 1, less the order's part."""
    series = noise((runs, sessions, table.scenarios + 1), random)
    logs: Logs = math.sqrt(1 - table.shared) * series[:, :, 1:]
    logs += math.sqrt(table.shared) * series[:, :, :1]
    logs /= logs[:, ::2].mean(axis=2).std()
    return logs


class LowestCoverage(NamedTuple):
    """Over every size of noise and every time limit."""

    with_allowance: float
    without: float
    disagreements: int


def lowest_coverage(noise: SessionNoise, table: Table) -> LowestCoverage:
    random = np.random.default_rng(SEED)
    logs = PRECISION * draw(noise, table, RUNS, MAX_SESSIONS, random)
    looks = looks_at(logs)
    with_allowance = []
    without = []
    disagreements = 0
    for run, (size, sessions) in enumerate(product(NOISE_TO_PRECISION, SESSIONS_IN_TIME)):
        limits = Limits(precision=PRECISION / size, sessions=sessions)
        intervals = run_many(looks, limits)
        with_allowance.append(intervals.share_that_hold(0))
        without.append(run_many(looks, limits, with_allowance=False).share_that_hold(0))
        disagreements += not agrees(run_one(logs[run], limits), intervals, run)
    return LowestCoverage(min(with_allowance), min(without), disagreements)


def coverage_at_the_stop() -> bool:
    print("How often all rows held the truth at once, at the worst size of noise and time limit.")
    print("In brackets: stopping on the width with no allowance.")
    print(f"| Noise | {' | '.join(TABLES)} |")
    paired = [each for item in PAIRED_NOISES.items() for each in _coverage_row(*item)]
    print("Noise that singles out one side, which has no target:")
    one_sided = [each for item in ONE_SIDED_NOISES.items() for each in _coverage_row(*item)]
    disagreements = sum(each.disagreements for each in paired + one_sided)
    lowest = min(each.with_allowance for each in paired)
    met = [
        at_most("Runs in which the referee's own code gave another table", disagreements, 0),
        at_least("The lowest coverage at the stop", lowest, 0.94),
    ]
    return all(met)


def _coverage_row(name: str, noise: SessionNoise) -> list[LowestCoverage]:
    row = [lowest_coverage(noise, table) for table in TABLES.values()]
    cells = [f"{100 * each.with_allowance:.1f} ({100 * each.without:.1f})" for each in row]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return row


def power(session_noise: float, sessions: int) -> bool:
    """Give the share of default comparisons that fail, for each true slowdown."""
    random = np.random.default_rng(SEED)
    logs = session_noise * draw(normal, USUAL_TABLE, RUNS, sessions, random)
    limits = Limits(precision=PRECISION, sessions=sessions)
    equal = run_many(looks_at(logs), limits)
    half_width = np.median(equal.high[:, -1] - equal.low[:, -1]) / 2
    print(f"Noise of {session_noise:.1%} a session, and time for {sessions} sessions.")
    print(f"The median half-width of `overall` is {half_width:.2%}.")
    print("| Slowdown | Fails if it is in every scenario | Fails if it is in one of four |")
    failures = {}
    for slowdown in (0, 0.02, 0.03, 0.05):
        everywhere = np.full(USUAL_TABLE.scenarios, -math.log1p(slowdown))
        in_one = everywhere * (np.arange(USUAL_TABLE.scenarios) == 0)
        failures[slowdown] = _share_that_fail(run_many(looks_at(logs + everywhere), limits))
        in_one_failures = _share_that_fail(run_many(looks_at(logs + in_one), limits))
        print(f"| {slowdown:.0%} | {failures[slowdown]:.1%} | {in_one_failures:.1%} |")
    return at_least("The share that fail a slowdown of 5%", failures[0.05], 0.95)


def _share_that_fail(intervals: Intervals) -> float:
    return float((intervals.high < LIMIT).any(axis=1).mean())


def advice_that_settles() -> bool:
    """Follow each headline that says "would settle it", and see whether the new run does."""
    random = np.random.default_rng(SEED)
    print("| Slowdown | Noise a session | Runs that were advised | Settled by the advice |")
    outcomes = []
    for slowdown, noise in product((0, 0.005, 0.02, 0.03), (0.007, 0.015, 0.03)):
        truth = -math.log1p(slowdown)
        firsts = truth + noise * draw(normal, USUAL_TABLE, ADVICE_RUNS, 30, random)
        repeats = truth + noise * draw(normal, USUAL_TABLE, ADVICE_RUNS, MAX_SESSIONS, random)
        followed = map(_is_settled_by_advice, firsts, repeats)
        settled = [each for each in followed if each is not None]
        print(f"| {slowdown:.1%} | {noise:.1%} | {len(settled)} | {sum(settled)} |", flush=True)
        outcomes += settled
    return at_least("The share of advice that settled its row", float(np.mean(outcomes)), 0.75)


def _is_settled_by_advice(first: Logs, repeat: Logs) -> bool | None:
    """Return None if the first run has no such advice to give."""
    limits = Limits(precision=PRECISION, sessions=len(first))
    comparison = run_one(first, limits)
    rows = (*comparison.results, *comparison.overall)
    lows = np.log([min(row.ci95 or ()) for row in rows])
    worst = int(lows.argmin())
    if lows[worst] >= LIMIT or any(row.too_slow for row in rows):
        return None
    advice = advice_for(rows[worst], comparison)
    if advice is None or not advice.settles:
        return None
    again = run_many(looks_at(repeat[None]), _following(advice, limits))
    return not again.low[0, worst] < LIMIT <= again.high[0, worst]


def _following(advice: Advice, limits: Limits) -> Limits:
    sessions = limits.sessions
    if advice.minutes is not None:
        seconds = 60 * advice.minutes - SECONDS_BEFORE_TIMING
        sessions = int(seconds / limits.session_seconds) // 2 * 2
    return Limits(precision=advice.precision or limits.precision, sessions=sessions)
