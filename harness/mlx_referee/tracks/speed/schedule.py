"""Who runs when: the choice of schedule, and the length of a stint. Pure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.identity import Machine
from mlx_referee.formats.sessions import Schedule
from mlx_referee.tracks.runtime import Turn


@dataclass(frozen=True)
class Pace:
    """The baseline's seconds for one token in each phase, at its best in the warm-up."""

    prefill: float
    decode: float

    @classmethod
    def of(cls, turns: Sequence[Turn], seconds: Sequence[float]) -> "Pace":
        rates = [(t.prefill, s / len(t.tokens)) for t, s in zip(turns, seconds, strict=True)]
        return cls(*(min(rate for kind, rate in rates if kind is phase) for phase in (True, False)))


def choose_schedule(challenge: Challenge, machine: Machine, official: bool = False) -> Schedule:
    """Work queued on a GPU or a disk outlives a freeze, and a large model does not fit twice.

    Without a cgroup, a process that is too brief to be seen can work for nothing.
    """
    workload = challenge.workload
    if workload.schedule != "auto":
        return workload.schedule
    fits_twice = 2 * challenge.limits.memory_gb <= 0.9 * machine.memory_gb
    together = machine.device == "cpu" and fits_twice and not workload.cold_files
    return (
        "interleaved" if together and (machine.freezer == "cgroup" or not official) else "exclusive"
    )


def stints(turns: Sequence[Turn], pace: Pace, seconds: float) -> list[int]:
    """How many turns a side takes in a row, each time that it is thawed.

    A stint has a fixed cost: a thaw, a freeze, and caches that the rival has emptied, by accident
    or on purpose. So it takes all the turns that fit in `seconds`, which makes that cost small.
    """
    counts: list[int] = []
    filled = math.inf
    for turn in turns:
        cost = len(turn.tokens) * (pace.prefill if turn.prefill else pace.decode)
        if filled + cost > seconds:
            counts.append(0)
            filled = 0.0
        counts[-1] += 1
        filled += cost
    return counts
