"""Turns a challenge's settings into what the measuring core takes."""

from collections.abc import Sequence

from mlx_referee.contest.tracks.speed.cases import public_sessions
from mlx_referee.contest.tracks.track import RunContext
from mlx_referee.formats.challenge import Challenge, Plan
from mlx_referee.formats.golden import Golden
from mlx_referee.formats.identity import Machine
from mlx_referee.formats.timings import Schedule
from mlx_referee.formats.types import Device
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.fidelity import FidelityRule
from mlx_referee.measure.sessions import Session, Workload, measure


def tolerance_key(recorded_on: Device, device: Device) -> str:
    return "tolerance" if recorded_on == device == "cpu" else "gpu_tolerance"


def fidelity_rule(context: RunContext, recorded_on: Device) -> FidelityRule:
    key = tolerance_key(recorded_on, context.machine.device)
    return FidelityRule(getattr(context.challenge.fidelity, key))


def choose_schedule(challenge: Challenge, machine: Machine, official: bool = False) -> Schedule:
    """Interleave the sides where that is safe and both fit.

    Work queued on a GPU or a disk outlives a freeze. Without a cgroup, a process that is too brief
    to be seen can work for nothing.
    """
    workload = challenge.workload
    if workload.schedule != "auto":
        return workload.schedule
    fits_twice = 2 * challenge.limits.memory_gb <= 0.9 * machine.memory_gb
    together = machine.device == "cpu" and fits_twice and not workload.cold_files
    frozen_for_sure = machine.freezer == "cgroup" or not official
    return "interleaved" if together and frozen_for_sure else "exclusive"


def rehearse(
    context: RunContext, candidate: Engine, golden: Golden, plan: Plan
) -> Sequence[Session]:
    """Time sessions on the public golden outside a run, to study the timing itself."""
    challenge = context.challenge
    sessions = dict(enumerate(public_sessions(golden, plan)))
    workload = Workload(sessions, golden.cases[0], challenge.workload.stint_seconds)
    schedule = choose_schedule(challenge, context.machine, official=True)
    rule = fidelity_rule(context, golden.device)
    return measure(context, context.baseline, candidate, workload, schedule, rule)
