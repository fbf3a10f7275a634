"""Turns a challenge's settings into what the measuring core takes."""

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.identity import Machine
from mlx_referee.formats.timings import Schedule
from mlx_referee.formats.types import Mode
from mlx_referee.measure.fidelity import Allowed, Budget, is_mixture
from mlx_referee.measure.memory_fit import pairs_that_fit, usable_memory_gb
from mlx_referee.measure.reference import FLOAT32_ROOM
from mlx_referee.measure.sessions import SessionSettings

SIXTEEN_BITS = "arithmetic-16-bit"


def budget_rule(context: RunContext) -> Budget:
    rules = context.challenge.fidelity
    allowed = {each.name: Allowed(top=each.error, tail=each.tail_error) for each in rules.allow}
    arithmetic = allowed.pop(SIXTEEN_BITS, Allowed())
    return Budget(
        budget=rules.budget,
        floor=rules.floor,
        mixture=is_mixture(context),
        arithmetic=arithmetic,
        extras=tuple(allowed.values()),
    )


def session_settings(context: RunContext, official: bool) -> SessionSettings:
    return SessionSettings(
        schedule=choose_schedule(context.challenge, context.machine, official),
        stint_seconds=context.stint_seconds,
        settle_seconds=context.challenge.workload.settle_seconds,
        spare_cores=context.spare_cores,
    )


def sessions_ahead(challenge: Challenge, machine: Machine) -> int:
    """Say how many later sessions' workers may wait, loaded, while a session is timed.

    Without a cgroup, a waiting worker could wake itself and disturb the baseline.
    """
    if machine.freezer != "cgroup":
        return 0
    return max(_pairs_that_fit(challenge, machine) - 1, 0)


def takes_gate_together(context: RunContext, mode: Mode) -> bool:
    """Say whether both sides take the public gate at the same time.

    In an official run they do so only on a GPU that they will share in the sessions too, since
    compiling there takes much of the run.
    """
    if not _pairs_that_fit(context.challenge, context.machine):
        return False
    if mode != "official":
        return True
    schedule = choose_schedule(context.challenge, context.machine, official=True)
    return context.on_gpu and schedule == "interleaved"


def keeps_reference_loaded(context: RunContext) -> bool:
    """Say whether the reference loads during the public gate, and stays to the end.

    That pays on a GPU, where it has kernels of its own to compile. It has to fit beside every
    worker that may be loaded at once, and may not hold files that are meant to be cold.
    """
    if not context.on_gpu or context.cold_files:
        return False
    pairs_loaded = 1 + len(context.spare_cores)
    spare_pairs = _pairs_that_fit(context.challenge, context.machine) - pairs_loaded
    return 2 * spare_pairs >= FLOAT32_ROOM


def references_at_once(context: RunContext) -> int:
    """Say how many references may replay the sessions, whose workers have left their room by then.

    On a GPU, a replay is mostly the work of one of the host's cores.
    """
    if not keeps_reference_loaded(context):
        return 1
    workers_loaded = 2 * (1 + len(context.spare_cores))
    return 1 + workers_loaded // FLOAT32_ROOM


def choose_schedule(challenge: Challenge, machine: Machine, official: bool = False) -> Schedule:
    """Interleave the sides where that is safe and both fit.

    Work queued on a disk outlives a freeze, and no one is charged for it. Without a cgroup, a
    process that is too brief to be seen can work for nothing.
    """
    workload = challenge.workload
    if workload.schedule != "auto":
        return workload.schedule
    together = _pairs_that_fit(challenge, machine) > 0 and not workload.cold_files
    frozen_for_sure = machine.freezer == "cgroup" or not official
    return "interleaved" if together and frozen_for_sure else "exclusive"


def _pairs_that_fit(challenge: Challenge, machine: Machine) -> int:
    usable_gb = usable_memory_gb(machine.memory_gb, machine.card_memory_gb)
    return pairs_that_fit(challenge.limits.memory_gb, usable_gb)
