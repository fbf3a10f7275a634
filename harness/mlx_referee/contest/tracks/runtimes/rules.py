"""Turns a challenge's settings into what the measuring core takes."""

from dataclasses import replace

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.identity import Machine
from mlx_referee.formats.timings import Schedule
from mlx_referee.formats.types import Device, Mode
from mlx_referee.measure.fidelity import Allowed, Budget, is_mixture

SIXTEEN_BITS = "arithmetic-16-bit"


def tolerance_key(recorded_on: Device, device: Device) -> str:
    return "tolerance" if recorded_on == device == "cpu" else "gpu_tolerance"


def budget_rule(context: RunContext, seed: str = "") -> Budget:
    rules = context.challenge.fidelity
    allowed = {each.name: Allowed(each.error, each.tail_error) for each in rules.allow}
    arithmetic = allowed.pop(SIXTEEN_BITS, Allowed())
    extras = tuple(allowed.values())
    mixture = is_mixture(context)
    return Budget(seed, rules.budget, rules.floor, mixture, arithmetic, extras)


def pairs_that_fit(challenge: Challenge, machine: Machine) -> int:
    memory = min(machine.memory_gb, machine.card_memory_gb or machine.memory_gb)
    return int(0.9 * memory / (2 * challenge.limits.memory_gb))


def fits_twice(challenge: Challenge, machine: Machine) -> bool:
    return pairs_that_fit(challenge, machine) >= 1


def sessions_ahead(challenge: Challenge, machine: Machine) -> int:
    """Say how many later sessions' workers may wait, loaded, while a session is timed.

    Without a cgroup, a waiting worker could wake itself and disturb the baseline.
    """
    return max(pairs_that_fit(challenge, machine) - 1, 0) if machine.freezer == "cgroup" else 0


def gate_bench(context: RunContext, mode: Mode) -> tuple[RunContext, bool]:
    """Return the bench for a public gate, and whether both sides take it at the same time.

    In an official run they do so only on a GPU that they will share in the sessions too, since
    compiling there takes much of the run.
    """
    challenge, machine, official = context.challenge, context.machine, mode == "official"
    shown = replace(context, shows_output=not official)
    shared = context.device != "cpu" and choose_schedule(challenge, machine, True) == "interleaved"
    if (official and not shared) or not fits_twice(challenge, machine):
        return shown, False
    # BLAS threads spin, so more of them than there are cores is very slow.
    threads = min(context.launcher.threads, max(machine.cores // 2, 1))
    return replace(shown, launcher=context.launcher.with_threads(threads)), True


def choose_schedule(challenge: Challenge, machine: Machine, official: bool = False) -> Schedule:
    """Interleave the sides where that is safe and both fit.

    Work queued on a disk outlives a freeze, and no one is charged for it. Without a cgroup, a
    process that is too brief to be seen can work for nothing.
    """
    workload = challenge.workload
    if workload.schedule != "auto":
        return workload.schedule
    together = fits_twice(challenge, machine) and not workload.cold_files
    frozen_for_sure = machine.freezer == "cgroup" or not official
    return "interleaved" if together and frozen_for_sure else "exclusive"
