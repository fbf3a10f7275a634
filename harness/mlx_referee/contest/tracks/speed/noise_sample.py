"""Times the speed track's sessions outside a run, to study the timing itself."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from msgspec.structs import replace

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.runtimes.benchmark import time_outside_a_run
from mlx_referee.contest.tracks.speed.totals import weights_of
from mlx_referee.contest.tracks.speed.work import SpeedWork
from mlx_referee.contest.tracks.track import NoiseSample
from mlx_referee.formats.golden import Golden
from mlx_referee.formats.timings import DECODE, PREFILL
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.sample_size import TimedPart
from mlx_referee.measure.speedups import estimate_speedups

MOST_DECODE_TOKENS = 8192
MOST_PREFILLS = 64


def sample_noise(
    context: RunContext, candidate: Engine, golden: Golden, sessions: int
) -> NoiseSample:
    plan = replace(context.challenge.official, sessions=sessions)
    timed = time_outside_a_run(context, SpeedWork(context, golden), candidate, plan)
    weights = weights_of(context.challenge)
    found = estimate_speedups(timed, weights)

    def part(name: str, setting: str, count: int, most: int) -> TimedPart:
        return TimedPart(
            name=name,
            weight=weights[name],
            speedups=found.parts[name].by_session,
            seconds=fmean(session.baseline.seconds_in(name) for session in timed),
            setting=setting,
            count=count,
            most=most,
        )

    def resized(counts: Sequence[int]) -> dict[str, Any]:
        decode_tokens, prefills = counts
        official = {"decode_tokens": decode_tokens, "prefills": max(prefills, plan.prefills)}
        return {"official": official}

    # The public golden may have fewer prompts than a hidden session, so its own count is the unit.
    prompts = len(timed[0].baseline.requests)
    parts = [
        part(DECODE, "official.decode_tokens", plan.decode_tokens, MOST_DECODE_TOKENS),
        part(PREFILL, "official.prefills", prompts, MOST_PREFILLS),
    ]
    return NoiseSample(timed, found.overall, parts, resized)
