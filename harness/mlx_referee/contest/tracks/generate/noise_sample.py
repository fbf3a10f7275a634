"""Times the generate track's sessions outside a run, to study the timing itself."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from msgspec.structs import replace

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.generate.totals import weights_of
from mlx_referee.contest.tracks.generate.work import GenerateWork
from mlx_referee.contest.tracks.runtimes.benchmark import time_outside_a_run
from mlx_referee.contest.tracks.track import NoiseSample
from mlx_referee.formats.corpus import Corpus
from mlx_referee.formats.scenarios import MAX_STREAMS
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.sample_size import TimedPart
from mlx_referee.measure.speedups import estimate_speedups


def sample_noise(
    context: RunContext, candidate: Engine, public: Corpus, sessions: int
) -> NoiseSample:
    plan = replace(context.challenge.official, sessions=sessions)
    timed = time_outside_a_run(context, GenerateWork(context, public), candidate, plan)
    weights = weights_of(context.challenge)
    found = estimate_speedups(timed, weights)
    parts = [
        TimedPart(
            name=each.name,
            weight=weights[each.name],
            speedups=found.parts[each.name].by_session,
            seconds=fmean(session.baseline.seconds_in(each.name) for session in timed),
            setting="repeats",
            count=each.repeats,
            most=MAX_STREAMS,
        )
        for each in context.challenge.scenario
    ]
    return NoiseSample(timed, found.overall, parts, _resized)


def _resized(counts: Sequence[int]) -> dict[str, Any]:
    return {"scenario": [{"repeats": count} for count in counts]}
