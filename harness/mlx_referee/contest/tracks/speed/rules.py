"""Turns a challenge's settings into what the measuring core takes."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import msgspec

from mlx_referee.contest.tracks.speed.cases import public_sessions
from mlx_referee.contest.tracks.track import Rehearsal, RunContext
from mlx_referee.formats.challenge import Challenge, Fidelity, Plan
from mlx_referee.formats.golden import Golden
from mlx_referee.formats.identity import Machine
from mlx_referee.formats.score import LOOSENED
from mlx_referee.formats.timings import Schedule
from mlx_referee.formats.types import Device, Mode
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.fidelity import Allowed, Budget, FidelityRule, Tolerance
from mlx_referee.measure.lengths import reach, sliding_window
from mlx_referee.measure.sample_size import TimedPart
from mlx_referee.measure.sessions import Session, Workload, measure
from mlx_referee.measure.speedups import Phase, decode, prefill, speedups_of

SIXTEEN_BITS = "arithmetic-16-bit"


def tolerance_key(recorded_on: Device, device: Device) -> str:
    return "tolerance" if recorded_on == device == "cpu" else "gpu_tolerance"


def fidelity_rule(context: RunContext, golden: Golden) -> FidelityRule:
    rules = context.challenge.fidelity
    if rules.rule == "tolerance" or golden.sketch_seed is None:
        key = tolerance_key(golden.device, context.machine.device)
        return Tolerance(golden.sketch_seed or secrets.token_hex(32), getattr(rules, key))
    return budget_rule(context, golden.sketch_seed)


def budget_rule(context: RunContext, seed: str = "") -> Budget:
    rules = context.challenge.fidelity
    allowed = {each.name: Allowed(each.error, each.tail_error) for each in rules.allow}
    arithmetic = allowed.pop(SIXTEEN_BITS, Allowed())
    extras = tuple(allowed.values())
    mixture = is_mixture(context)
    return Budget(seed, rules.budget, rules.floor, mixture, arithmetic, extras)


def is_mixture(context: RunContext) -> bool:
    names = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
    return (context.model_setting(*names) or 0) > 1


def fits_twice(challenge: Challenge, machine: Machine) -> bool:
    memory = min(machine.memory_gb, machine.card_memory_gb or machine.memory_gb)
    return 2 * challenge.limits.memory_gb <= 0.9 * memory


def gate_bench(context: RunContext, mode: Mode) -> tuple[RunContext, bool]:
    """Return the bench for a public gate, and whether both sides take it at the same time.

    Outside an official run, it matters more to be quick than that neither can disturb the other.
    """
    shown = replace(context, shows_output=mode != "official")
    if mode == "official" or not fits_twice(context.challenge, context.machine):
        return shown, False
    # BLAS threads spin, so more of them than there are cores is very slow.
    threads = min(context.launcher.threads, max(context.machine.cores // 2, 1))
    return replace(shown, launcher=context.launcher.with_threads(threads)), True


def warn_about_rules(context: RunContext, golden: Golden) -> None:
    """Tell the organiser where this challenge checks less than it could."""
    rules, warn = context.challenge.fidelity, context.progress.warn
    if rules.rule == "tolerance":
        warn(
            "This challenge holds logits to a fixed tolerance, which in 16 bits lets other models"
            " through. The organiser can move it to an accuracy budget with `referee upgrade`."
        )
        if context.machine.device == "cpu" and golden.device != "cpu":
            warn(LOOSENED)
    elif (rules.tolerance, rules.gpu_tolerance) != (Fidelity().tolerance, Fidelity().gpu_tolerance):
        warn('A tolerance is set, but it applies only with fidelity.rule = "tolerance".')
    if (window := sliding_window(context)) and window >= reach(context):
        warn(
            f"No request crosses the model's sliding window of {window:,} tokens, so a runtime"
            " could ignore it. Raise workload.question_tokens to have it checked."
        )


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


def rehearse(context: RunContext, candidate: Engine, golden: Golden, sessions: int) -> Rehearsal:
    """Time official sessions on the public golden, outside a run."""
    plan, rules = (
        msgspec.structs.replace(context.challenge.official, sessions=sessions),
        context.challenge.score,
    )
    timed = time_plan(context, candidate, golden, plan)
    found = speedups_of(timed, rules.weights)

    def seconds(phase: Phase) -> float:
        return fmean(sum(taken for _, taken in phase(session.baseline)) for session in timed)

    # The public golden may have fewer prompts than a hidden session, so its own count is the unit.
    parts = [
        TimedPart(
            "decode",
            rules.decode_weight,
            found.decode.session_speedups,
            seconds(decode),
            "official.decode_tokens",
            plan.decode_tokens,
            8192,
        ),
        TimedPart(
            "prefill",
            rules.prefill_weight,
            found.prefill.session_speedups,
            seconds(prefill),
            "official.prefills",
            len(timed[0].baseline.requests),
            64,
        ),
    ]

    def resized(counts: Sequence[int]) -> dict[str, Any]:
        return {"official": {"decode_tokens": counts[0], "prefills": max(counts[1], plan.prefills)}}

    return Rehearsal(timed, found, parts, resized)


def time_plan(
    context: RunContext, candidate: Engine, golden: Golden, plan: Plan
) -> Sequence[Session]:
    challenge = context.challenge
    sessions = dict(enumerate(public_sessions(golden, plan)))
    workload = Workload(sessions, golden.cases[0], challenge.workload.stint_seconds)
    schedule = choose_schedule(challenge, context.machine, official=True)
    rule = fidelity_rule(context, golden)
    return measure(context, context.baseline, candidate, workload, schedule, rule).sessions
