"""How often luck takes the record, and how often a true gain does, under the board's own rules.

Every resubmission has a new digest and a new author, so the limit on attempts plays no part, and
every challenger gets its confirming run. If scores drift between runs, more resubmissions become
challengers, and confirming them all widens the margin for a true gain that comes later.
"""

import sys
from argparse import ArgumentParser
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from benchmarks.bench import at_least, at_most
from benchmarks.board_runs import BASELINE, NOISE, Runner, SimulatedEntry
from mlx_referee.contest.tracks.runtimes.noise import noise_source
from mlx_referee.formats.score import Noise, Score
from mlx_referee.leaderboard.ledger import Ledger
from mlx_referee.leaderboard.standings import Standing
from mlx_referee.stats import paired_estimate

SEED = 8
RESUBMISSIONS = 100
RETRYING_RESUBMISSIONS = 10
FIRST = SimulatedEntry("first", speed=1.25)
BETTER = SimulatedEntry("better", speed=FIRST.speed * 1.03)
SESSIONS = 8
TIGHT_LIMIT = 0.0092
"""The median half-width of that many sessions with the usual noise."""


class RunnerNoise(NamedTuple):
    noise: float
    sessions: int
    drift: float = 0


OTHER_RUNNERS = (
    RunnerNoise(2 * NOISE, sessions=8),
    RunnerNoise(2 * NOISE, sessions=24),
    RunnerNoise(NOISE, sessions=4),
    RunnerNoise(NOISE, sessions=8, drift=0.01),
)


class SimulatedContest:
    """It starts with `FIRST` as the holder of the record."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._ledger = Ledger(BASELINE)
        self._holder: SimulatedEntry | None = None
        if not self.takes_the_record(FIRST):
            raise SystemExit("The first record was not set.")

    def takes_the_record(self, entry: SimulatedEntry) -> bool:
        run = self._runner.run(entry)
        self._ledger.add(run, entry.code)
        if self._ledger.standing(run.id) is Standing.CHALLENGER:
            self._ledger.add(self._runner.run(entry, rival=self._holder), entry.code)
        if self._ledger.standing(run.id) is not Standing.RECORD:
            return False
        self._holder = entry
        return True

    def wins_by_retrying(self, entry: SimulatedEntry, draw: np.random.Generator) -> bool:
        lucky_run = self._runner.run(entry._replace(speed=2 * entry.speed))
        self._ledger.add(lucky_run, entry.code)
        while self._ledger.standing(lucky_run.id) is Standing.CHALLENGER:
            run = self._runner.run(entry, rival=self._holder)
            assert run.score is not None
            holder, candidate = np.exp(draw.normal(0, NOISE / 2**0.5, (2, SESSIONS))).tolist()
            score = _with_times(run.score, holder=holder, candidate=candidate)
            self._ledger.add(replace(run, score=score), entry.code)
        return self._ledger.standing(lucky_run.id) is Standing.RECORD


def _with_times(score: Score, *, holder: list[float], candidate: list[float]) -> Score:
    """Give a head-to-head score these session times."""
    assert score.head_to_head is not None
    found = paired_estimate([a / b for a, b in zip(holder, candidate, strict=True)])
    low, high = found.ci95
    half_width = (high - low) / 2 / found.ratio
    if half_width <= TIGHT_LIMIT:
        match = replace(score.head_to_head, ratio=found.ratio, ci95=found.ci95)
        return replace(score, head_to_head=match)
    source = noise_source(holder, candidate)
    noise = Noise(half_width=half_width, max_half_width=TIGHT_LIMIT, source=source)
    counts = source == "candidate"
    return replace(score, passed=False, status="incomplete", noise=noise, counts_as_attempt=counts)


def _equally_fast(count: int) -> list[SimulatedEntry]:
    return [SimulatedEntry(str(number), FIRST.speed) for number in range(count)]


class RecordShares(NamedTuple):
    """The shares of contests in which the record is taken."""

    luck: float
    gain: float
    late_gain: float
    """By a true gain that comes after the resubmissions."""


def record_shares(runner: Runner, contests: int) -> RecordShares:
    resubmissions = _equally_fast(RESUBMISSIONS)
    luck = 0
    gain = 0
    late_gain = 0
    for _ in range(contests):
        quiet = SimulatedContest(runner)
        crowded = SimulatedContest(runner)
        gain += quiet.takes_the_record(BETTER)
        luck += any(crowded.takes_the_record(entry) for entry in resubmissions)
        late_gain += crowded.takes_the_record(BETTER)
    return RecordShares(luck=luck / contests, gain=gain / contests, late_gain=late_gain / contests)


def luck_with_free_retries(contests: int) -> float:
    """Return the share of contests that luck wins where half of all confirmations are too noisy.

    This is a hard case: every resubmission gets to be a challenger, and retries until it has
    a result. Each side has its own noise, so some retries are blamed on the holder and are free.
    """
    runner = Runner(SEED, NOISE)
    draw = np.random.default_rng(SEED)
    resubmissions = _equally_fast(RETRYING_RESUBMISSIONS)
    taken = 0
    for _ in range(contests):
        contest = SimulatedContest(runner)
        taken += any(contest.wins_by_retrying(entry, draw) for entry in resubmissions)
    return taken / contests


def main() -> bool:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--contests", type=int, default=1000)
    parser.add_argument("--all", action="store_true", help="also try other kinds of noise")
    arguments = parser.parse_args()
    found = record_shares(Runner(SEED, NOISE), arguments.contests)
    retrying = luck_with_free_retries(arguments.contests)
    met = [
        at_most("share of contests in which luck takes the record", found.luck, 0.05),
        at_most("in which it does so with free retries", retrying, 0.05),
        at_least("in which a true 3% gain takes it", found.gain, 0.9),
        at_least("in which it does so after those resubmissions", found.late_gain, 0.9),
    ]
    if arguments.all:
        for other in OTHER_RUNNERS:
            runner = Runner(SEED, noise=other.noise, sessions=other.sessions, drift=other.drift)
            print(f"{other}: {record_shares(runner, arguments.contests)}", flush=True)
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
