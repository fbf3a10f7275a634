"""The speed track's fidelity rule, and its sessions outside a run."""

import secrets
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import msgspec

from mlx_referee.contest.tracks.runtimes.rules import budget_rule, choose_schedule, tolerance_key
from mlx_referee.contest.tracks.speed.cases import public_sessions
from mlx_referee.contest.tracks.track import Rehearsal, RunContext
from mlx_referee.formats.challenge import Fidelity, Plan
from mlx_referee.formats.golden import Golden
from mlx_referee.formats.score import LOOSENED
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.fidelity import FidelityRule, Tolerance
from mlx_referee.measure.lengths import reach, sliding_window
from mlx_referee.measure.sample_size import TimedPart
from mlx_referee.measure.sessions import Session, Workload, measure
from mlx_referee.measure.speedups import Phase, decode, prefill, speedups_of


def fidelity_rule(context: RunContext, golden: Golden) -> FidelityRule:
    rules = context.challenge.fidelity
    if rules.rule == "tolerance" or golden.sketch_seed is None:
        key = tolerance_key(golden.device, context.machine.device)
        return Tolerance(golden.sketch_seed or secrets.token_hex(32), getattr(rules, key))
    return budget_rule(context, golden.sketch_seed)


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
