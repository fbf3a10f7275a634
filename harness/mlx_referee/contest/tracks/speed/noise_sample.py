"""Times the speed track's sessions outside a run, to study the timing itself."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import msgspec

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.runtimes.rules import choose_schedule
from mlx_referee.contest.tracks.speed.cases import public_sessions
from mlx_referee.contest.tracks.speed.rules import fidelity_rule
from mlx_referee.contest.tracks.track import NoiseSample
from mlx_referee.formats.challenge import Plan
from mlx_referee.formats.golden import Golden
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.sample_size import TimedPart
from mlx_referee.measure.sessions import Session, Workload, measure
from mlx_referee.measure.speedups import Phase, decode, prefill, speedups_of


def sample_noise(
    context: RunContext, candidate: Engine, golden: Golden, sessions: int
) -> NoiseSample:
    """Time official sessions on the public golden, outside a run."""
    plan = msgspec.structs.replace(context.challenge.official, sessions=sessions)
    rules = context.challenge.score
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

    return NoiseSample(timed, found, parts, resized)


def time_plan(
    context: RunContext, candidate: Engine, golden: Golden, plan: Plan
) -> Sequence[Session]:
    challenge = context.challenge
    sessions = dict(enumerate(public_sessions(golden, plan)))
    workload = Workload(sessions, golden.cases[0], context.stint_seconds)
    schedule = choose_schedule(challenge, context.machine, official=True)
    rule = fidelity_rule(context, golden)
    return measure(context, context.baseline, candidate, workload, schedule, rule).sessions
