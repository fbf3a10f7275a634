"""How often each interval holds the true speedup, in seeded simulations of a noisy machine."""

import sys
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.bench import at_least
from mlx_referee.stats import paired_estimate, ratio_estimate

SEED = 2026
RUNS = 6000
BOOTSTRAP_RUNS = 300
TOKENS = 64
BURST_STEPS = 5
SPEEDUP = 1.03
SESSIONS = (2, 3, 4, 6, 8, 15, 30)


@dataclass(frozen=True, kw_only=True)
class World:
    """Each figure is a standard deviation of a logarithm, or a chance."""

    drift: float = 0
    bursts: float = 0
    heavy_tails: bool = False
    process: float = 0
    first_side: float = 0
    machine: float = 0


_EVERYTHING = World(drift=0.02, bursts=0.02, heavy_tails=True, process=0.015, first_side=0.02)
WORLDS = {
    "drift": World(drift=0.02),
    "bursts": World(bursts=0.02),
    "heavy tails": World(heavy_tails=True),
    "process offsets": World(process=0.015, first_side=0.02),
    "all, one machine": _EVERYTHING,
    "all, 2 to 5 machines": replace(_EVERYTHING, machine=0.02),
}


class SimulatedRun(NamedTuple):
    """Each field has an item for each session."""

    baseline_seconds: NDArray[np.float64]
    candidate_seconds: NDArray[np.float64]
    machines: list[int]
    first_sides: list[str]


def step_seconds(world: World, sessions: int, random: np.random.Generator) -> NDArray[np.float64]:
    """Return a row for each session, with both sides' steps in the order of time."""
    shape = (sessions, 2 * TOKENS)
    logs = np.cumsum(random.normal(0, world.drift, shape), axis=1)
    jitter = random.standard_t(2.5, shape) if world.heavy_tails else random.normal(size=shape)
    logs += 0.03 * jitter.clip(-30, 100)
    bursts_begun = np.cumsum(random.random(shape) < world.bursts, axis=1)
    bursts_ended = np.pad(bursts_begun, ((0, 0), (BURST_STEPS, 0)))[:, :-BURST_STEPS]
    logs += 0.6 * (bursts_begun > bursts_ended)
    return np.exp(logs)


def simulate(world: World, sessions: int, random: np.random.Generator) -> SimulatedRun:
    steps = step_seconds(world, sessions, random)
    is_candidates = np.resize([False, True, True, False], 2 * TOKENS)
    offsets = np.exp(random.normal(0, world.process, (sessions, 2)))
    baseline = steps[:, ~is_candidates].sum(axis=1) * offsets[:, 0]
    candidate = steps[:, is_candidates].sum(axis=1) * offsets[:, 1]

    machine_count = min(int(random.integers(2, 6)), sessions) if world.machine else 1
    rounds, machines = np.divmod(np.arange(sessions), machine_count)
    candidate *= np.exp(random.normal(0, world.machine, machine_count))[machines] / SPEEDUP

    candidate_is_first = (rounds + machines) % 2 == 1
    baseline[~candidate_is_first] *= np.exp(world.first_side)
    candidate[candidate_is_first] *= np.exp(world.first_side)
    return SimulatedRun(
        baseline_seconds=baseline,
        candidate_seconds=candidate,
        machines=machines.tolist(),
        first_sides=["candidate" if is_first else "baseline" for is_first in candidate_is_first],
    )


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


def main() -> bool:
    print(f"The verdict's coverage, then the bootstrap's, by sessions: {SESSIONS}")
    verdicts = []
    for name, world in WORLDS.items():
        row = [coverage(world, sessions) for sessions in SESSIONS]
        cells = [f"{100 * each.verdict:.1f}, {100 * each.bootstrap:.0f}" for each in row]
        print(f"| {name} | {' | '.join(cells)} |")
        verdicts += [each.verdict for each in row]
    return at_least("The verdict's lowest coverage", min(verdicts), 0.94)


if __name__ == "__main__":
    sys.exit(not main())
