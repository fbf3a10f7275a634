"""How often luck takes the record, and how often a true gain does, under the board's own rules.

Every resubmission has a new digest and a new author, so the limit on attempts plays no part, and
every challenger gets its confirming run.
"""

import sys
from argparse import ArgumentParser
from collections import Counter

from benchmarks.bench import at_least, at_most
from benchmarks.board_runs import BASELINE, Runner
from mlx_referee.leaderboard.ledger import Ledger
from mlx_referee.leaderboard.standings import Standing

SEED, RESUBMISSIONS = 8, 100
HOLDER, GAIN = 1.25, 1.03
NOISE = 0.0115
"""A session's deviation in the official run of docs/benchmarks.md: 1.251, from 1.239 to 1.263."""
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


def main() -> bool:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--contests", type=int, default=1000)
    parser.add_argument("--all", action="store_true", help="also try other kinds of noise")
    arguments = parser.parse_args()
    found = shares(Runner(SEED, NOISE), arguments.contests)
    met = [
        at_most("share of contests in which luck takes the record", found["luck"], 0.05),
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
