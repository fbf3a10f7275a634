"""Kinds of noise that a machine may have, simulated step by step or session by session."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

TOKENS = 64
BURST_STEPS = 5
SPEEDUP = 1.03
POOLED_SESSIONS = 40_000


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


Shape = tuple[int, int, int]
"""Runs, sessions, and series that are independent of each other."""
SessionNoise = Callable[[Shape, np.random.Generator], NDArray[np.float64]]
"""Draws logarithms of speedups, of any size, whose true mean is 0. The sides start in turn."""


def normal(shape: Shape, random: np.random.Generator) -> NDArray[np.float64]:
    return random.normal(size=shape)


def _pooled(world: World, shape: Shape, random: np.random.Generator) -> NDArray[np.float64]:
    """Draw from a pool of sessions, since a session's steps take too long to simulate each time."""
    pool = simulate(world, POOLED_SESSIONS, random)
    logs = np.log(pool.baseline_seconds / pool.candidate_seconds)
    orders = np.arange(shape[1])[:, None] % 2
    picks = 2 * random.integers(POOLED_SESSIONS // 2, size=shape) + orders
    drawn: NDArray[np.float64] = (logs - logs.mean())[picks]
    return drawn


def _delays(
    base: float, head: float, shape: Shape, random: np.random.Generator
) -> NDArray[np.float64]:
    """Delays only ever add time: mostly a little, and now and then a lot."""
    return base * (random.exponential(size=shape) - 1) - head * (random.exponential(size=shape) - 1)


def _lasting(correlation: float, shape: Shape, random: np.random.Generator) -> NDArray[np.float64]:
    """Each session keeps so much of the last one's noise."""
    logs = random.normal(size=shape)
    for session in range(1, shape[1]):
        logs[:, session] *= np.sqrt(1 - correlation**2)
        logs[:, session] += correlation * logs[:, session - 1]
    return logs


def _slow_trend(shape: Shape, random: np.random.Generator) -> NDArray[np.float64]:
    """Pairing cancels a machine's speed, but not its trend, which favours each side in turn."""
    signs = np.resize([1.0, -1.0], shape[1])[:, None]
    trend: NDArray[np.float64] = signs * _lasting(0.8, shape, random)
    return normal(shape, random) + trend


def _spells(shape: Shape, random: np.random.Generator) -> NDArray[np.float64]:
    """Pairing does not cancel how noisy a machine is, and a quiet spell invites an early stop."""
    runs, sessions, _ = shape
    return normal(shape, random) * np.exp(0.5 * _lasting(0.8, (runs, sessions, 1), random))


PAIRED_NOISES: dict[str, SessionNoise] = {
    "normal": normal,
    **{name: partial(_pooled, world) for name, world in WORLDS.items() if not world.machine},
    "skewed delays": partial(_delays, 1, 1),
    "skewed delays, HEAD's 1.5 times BASE's": partial(_delays, 1, 1.5),
    "a trend that lasts for sessions": _slow_trend,
    "quiet and noisy spells": _spells,
}
"""A comparison times a model on one machine."""
ONE_SIDED_NOISES: dict[str, SessionNoise] = {
    "skewed delays, HEAD's twice BASE's": partial(_delays, 1, 2),
    "skewed delays, HEAD's alone": partial(_delays, 0, 1),
    "one side's luck lasts (correlation 0.2)": partial(_lasting, 0.2),
}
"""These single out a side, so pairing does not help. They show where a t interval gives way."""
