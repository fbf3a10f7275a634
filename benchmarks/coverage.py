"""How often each interval holds the true speedup, in seeded simulations of a noisy machine."""

import sys
from argparse import ArgumentParser
from typing import NamedTuple

import numpy as np

from benchmarks import stopping
from benchmarks.bench import at_least
from benchmarks.noise_worlds import SPEEDUP, TOKENS, WORLDS, World, simulate
from mlx_referee.compare.stopping import LEAST_SESSIONS
from mlx_referee.formats.comparison import MAX_SESSIONS
from mlx_referee.stats import paired_estimate, ratio_estimate

SEED = 2026
RUNS = 6000
BOOTSTRAP_RUNS = 300
SESSIONS = (2, 3, 4, 6, 8, 15, 30)


class Coverage(NamedTuple):
    """The share of runs in which each interval held the truth."""

    verdict: float
    bootstrap: float


def coverage(world: World, sessions: int) -> Coverage:
    random = np.random.default_rng([SEED, sessions])
    verdict = 0
    bootstrap = 0
    for number in range(RUNS):
        run = simulate(world, sessions, random)
        ratios = (run.baseline_seconds / run.candidate_seconds).tolist()
        low, high = paired_estimate(ratios, run.machines, run.first_sides).ci95
        verdict += low <= SPEEDUP <= high
        if number < BOOTSTRAP_RUNS:
            baseline_rates = [[TOKENS / seconds] for seconds in run.baseline_seconds]
            candidate_rates = [[TOKENS / seconds] for seconds in run.candidate_seconds]
            low, high = ratio_estimate(candidate_rates, baseline_rates).ci95
            bootstrap += low <= SPEEDUP <= high
    return Coverage(verdict=verdict / RUNS, bootstrap=bootstrap / BOOTSTRAP_RUNS)


def fixed_counts() -> bool:
    print(f"The verdict's coverage, then the bootstrap's, by sessions: {SESSIONS}")
    verdicts = []
    for name, world in WORLDS.items():
        row = [coverage(world, sessions) for sessions in SESSIONS]
        cells = [f"{100 * each.verdict:.1f}, {100 * each.bootstrap:.0f}" for each in row]
        print(f"| {name} | {' | '.join(cells)} |")
        verdicts += [each.verdict for each in row]
    return at_least("The verdict's lowest coverage", min(verdicts), 0.94)


def main() -> bool:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument(
        "name",
        nargs="?",
        default="fixed",
        choices=("fixed", "stopping", "power", "advice"),
        help="a fixed count of sessions; or, of a comparison, the interval at its stop, its power,"
        " or its advice",
    )
    parser.add_argument(
        "--session-noise",
        type=float,
        default=3.0,
        metavar="PERCENT",
        help="for power: the standard deviation of `overall` in one session",
    )
    parser.add_argument(
        "--sessions", type=int, default=30, help="for power: how many the time allows"
    )
    arguments = parser.parse_args()
    if not (LEAST_SESSIONS <= arguments.sessions <= MAX_SESSIONS):
        parser.error(f"--sessions must be from {LEAST_SESSIONS} to {MAX_SESSIONS}")
    match arguments.name:
        case "stopping":
            return stopping.coverage_at_the_stop()
        case "power":
            return stopping.power(arguments.session_noise / 100, arguments.sessions // 2 * 2)
        case "advice":
            return stopping.advice_that_settles()
    return fixed_counts()


if __name__ == "__main__":
    sys.exit(not main())
