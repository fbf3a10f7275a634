"""How often luck takes the record, and how often a true gain does, under the board's own rules.

Every resubmission has a new digest and a new author, so the limit on attempts plays no part, and
every challenger gets its confirming run.
"""

import sys
from argparse import ArgumentParser
from collections import Counter

import numpy as np
from msgspec.structs import replace

from benchmarks.bench import at_least, at_most
from benchmarks.board_runs import BASELINE, Runner
from mlx_referee.contest.tracks.runtimes.noise import noise_source
from mlx_referee.formats.score import Noise, Score
from mlx_referee.leaderboard.ledger import Ledger
from mlx_referee.leaderboard.standings import Standing
from mlx_referee.stats import paired_estimate

SEED, RESUBMISSIONS = 8, 100
HOLDER, GAIN = 1.25, 1.03
NOISE = 0.0115
"""A session's standard deviation on two shared cores. See docs/noise.md."""
RETRYING, TIGHT_LIMIT = 10, 0.0092
"""The limit is the median half width of eight sessions with that noise."""
OTHER_RUNNERS = ((2 * NOISE, 8, 0), (2 * NOISE, 24, 0), (NOISE, 4, 0), (NOISE, 8, 0.01))


class Contest:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._ledger = runner, Ledger(BASELINE)
        self._holder: tuple[str, float] | None = None

    def takes_the_record(self, code: str, speed: float) -> bool:
        entry = self._runner.run(code, speed)
        self._ledger.add(entry, code)
        if self._ledger.standing(entry.id) is Standing.CHALLENGER:
            self._ledger.add(self._runner.run(code, speed, self._holder), code)
        if taken := self._ledger.standing(entry.id) is Standing.RECORD:
            self._holder = code, speed
        return taken

    def wins_by_retrying(self, code: str, draw: np.random.Generator) -> bool:
        self._ledger.add(entry := self._runner.run(code, 2 * HOLDER), code)
        while self._ledger.standing(entry.id) is Standing.CHALLENGER:
            run = self._runner.run(code, HOLDER, self._holder)
            assert run.score
            holder, own = np.exp(draw.normal(0, NOISE / 2**0.5, (2, 8)))
            self._ledger.add(replace(run, score=_match(run.score, list(holder), list(own))), code)
        return self._ledger.standing(entry.id) is Standing.RECORD


def _match(score: Score, holder: list[float], own: list[float]) -> Score:
    """Give a head-to-head score these session times."""
    assert score.head_to_head
    found = paired_estimate([theirs / ours for theirs, ours in zip(holder, own, strict=True)])
    if (width := (found.ci95[1] - found.ci95[0]) / 2 / found.ratio) <= TIGHT_LIMIT:
        match = replace(score.head_to_head, ratio=found.ratio, ci95=found.ci95)
        return replace(score, head_to_head=match)
    noise = Noise(half_width=width, max_half_width=TIGHT_LIMIT, source=noise_source(holder, own))
    counts = noise.source == "candidate"
    return replace(score, passed=False, status="incomplete", noise=noise, counts_as_attempt=counts)


def shares(runner: Runner, contests: int) -> dict[str, float]:
    """Of contests whose record goes to luck, to one true gain, and to one that follows luck."""
    counts: Counter[str] = Counter()
    for _ in range(contests):
        fresh, besieged = Contest(runner), Contest(runner)
        if not all(contest.takes_the_record("first", HOLDER) for contest in (fresh, besieged)):
            raise SystemExit("The first record was not set.")
        counts["gain"] += fresh.takes_the_record("better", HOLDER * GAIN)
        counts["luck"] += any(
            besieged.takes_the_record(f"{n}", HOLDER) for n in range(RESUBMISSIONS)
        )
        counts["late gain"] += besieged.takes_the_record("better", HOLDER * GAIN)
    return {name: count / contests for name, count in counts.items()}


def luck_with_free_retries(contests: int) -> float:
    """Return the share of contests that luck wins where half of all confirmations are too noisy.

    This is a hard case: every resubmission gets to be a challenger, and retries until it has
    a result. Each side has its own noise, so some retries are laid to the holder and are free.
    """
    runner, draw, taken = Runner(SEED, NOISE), np.random.default_rng(SEED), 0
    for _ in range(contests):
        contest = Contest(runner)
        contest.takes_the_record("first", HOLDER)
        taken += any(contest.wins_by_retrying(f"{n}", draw) for n in range(RETRYING))
    return taken / contests


def main() -> bool:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--contests", type=int, default=1000)
    parser.add_argument("--all", action="store_true", help="also try other kinds of noise")
    arguments = parser.parse_args()
    found = shares(Runner(SEED, NOISE), arguments.contests)
    met = [
        at_most("share of contests in which luck takes the record", found["luck"], 0.05),
        at_most(
            "in which it does so with free retries",
            luck_with_free_retries(arguments.contests),
            0.05,
        ),
        at_least("in which a true 3% gain takes it", found["gain"], 0.9),
        at_least("in which it does so after those resubmissions", found["late gain"], 0.9),
    ]
    if arguments.all:
        for noise, sessions, drift in OTHER_RUNNERS:
            found = shares(Runner(SEED, noise, sessions, drift), arguments.contests)
            print(f"noise {noise}, {sessions} sessions, drift {drift}: {found}", flush=True)
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
