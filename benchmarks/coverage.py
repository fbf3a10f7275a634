"""How often each interval holds the true speedup, in seeded simulations of a noisy machine."""

import sys
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from benchmarks.bench import at_least
from mlx_referee.stats import paired_estimate, ratio_estimate

SEED, RUNS, BOOTSTRAP_RUNS, TOKENS, SPEEDUP = 2026, 6000, 300, 64, 1.03
SESSIONS = (2, 3, 4, 6, 8, 15, 30)
Times = NDArray[np.float64]


@dataclass(frozen=True)
class World:
    """Each figure is a standard deviation of a logarithm, or a chance."""

    drift: float = 0
    bursts: float = 0
    heavy_tails: bool = False
    process: float = 0
    first_side: float = 0
    machine: float = 0


WORLDS = {
    "drift": World(drift=0.02),
    "bursts": World(bursts=0.02),
    "heavy tails": World(heavy_tails=True),
    "process offsets": World(process=0.015, first_side=0.02),
    "all, one machine": World(0.02, 0.02, True, 0.015, 0.02),
    "all, 2 to 5 machines": World(0.02, 0.02, True, 0.015, 0.02, 0.02),
}


def simulate(world: World, sessions: int, random: np.random.Generator) -> tuple[Times, list[int]]:
    """Each session's seconds for the baseline and the candidate, and its machine."""
    turns = (sessions, 2 * TOKENS)
    logs = np.cumsum(random.normal(0, world.drift, turns), axis=1)
    logs += 0.03 * (
        random.standard_t(2.5, turns) if world.heavy_tails else random.normal(size=turns)
    ).clip(-30, 100)
    started = np.cumsum(random.random(turns) < world.bursts, axis=1)
    logs += 0.6 * (started > np.pad(started, ((0, 0), (5, 0)))[:, :-5])  # five turns each
    order = np.resize([False, True, True, False], 2 * TOKENS)
    seconds = np.stack([np.exp(logs[:, side]).sum(axis=1) for side in (~order, order)], axis=1)
    seconds *= np.exp(random.normal(0, world.process, (sessions, 2)))
    count = min(int(random.integers(2, 6)), sessions) if world.machine else 1
    machines = np.arange(sessions) % count
    seconds[:, 1] *= np.exp(random.normal(0, world.machine, count))[machines] / SPEEDUP
    seconds[np.arange(sessions), _first(sessions, count)] *= np.exp(world.first_side)
    return seconds, machines.tolist()


def _first(sessions: int, machines: int) -> NDArray[np.int64]:
    index = np.arange(sessions)
    return (index // machines + index % machines) % 2


def coverage(world: World, sessions: int) -> tuple[float, float]:
    random, verdict, bootstrap = np.random.default_rng([SEED, sessions]), 0, 0
    for run in range(RUNS):
        seconds, machines = simulate(world, sessions, random)
        orders = list(map(str, _first(sessions, max(machines) + 1)))
        low, high = paired_estimate((seconds[:, 0] / seconds[:, 1]).tolist(), machines, orders).ci95
        verdict += low <= SPEEDUP <= high
        if run < BOOTSTRAP_RUNS:
            control, current = ((TOKENS / side[:, None]).tolist() for side in seconds.T)
            low, high = ratio_estimate(current, control).ci95
            bootstrap += low <= SPEEDUP <= high
    return verdict / RUNS, bootstrap / BOOTSTRAP_RUNS


def main() -> bool:
    print(f"The verdict's coverage, then the bootstrap's, by sessions: {SESSIONS}")
    worst = 1.0
    for name, world in WORLDS.items():
        cells = [coverage(world, sessions) for sessions in SESSIONS]
        print(f"| {name} |", " | ".join(f"{100 * a:.1f}, {100 * b:.0f}" for a, b in cells), "|")
        worst = min(worst, *(verdict for verdict, _ in cells))
    return at_least("The verdict's lowest coverage", worst, 0.94)


if __name__ == "__main__":
    sys.exit(not main())
