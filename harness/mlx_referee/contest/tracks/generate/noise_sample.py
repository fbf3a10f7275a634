"""Times the generate track's sessions outside a run, to study the timing itself."""

from statistics import fmean

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.generate.benchmark import time_and_replay
from mlx_referee.contest.tracks.generate.gate import programme_for
from mlx_referee.contest.tracks.generate.totals import weights_of
from mlx_referee.contest.tracks.track import NoiseSample
from mlx_referee.formats.corpus import Corpus
from mlx_referee.formats.scenarios import MAX_STREAMS
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.prompts import read_material
from mlx_referee.measure.sample_size import TimedPart
from mlx_referee.measure.speedups import scenario_run, scenario_speedups


def sample_noise(
    context: RunContext, candidate: Engine, public: Corpus, sessions: int
) -> NoiseSample:
    """Time and check official sessions on the public texts, outside a run."""
    (material,) = read_material(context, public)
    programmes = {index: programme_for(context, "official", material) for index in range(sessions)}
    timed, _ = time_and_replay(context, candidate, None, programmes, official=True, hidden=False)
    found = scenario_speedups(timed, weights := weights_of(context.challenge))
    parts = [
        TimedPart(
            name=each.name,
            weight=weights[each.name],
            speedups=found.parts[each.name],
            seconds=fmean(scenario_run(session.baseline, each.name).seconds for session in timed),
            setting="repeats",
            count=each.repeats,
            most=MAX_STREAMS,
        )
        for each in context.challenge.scenario
    ]
    return NoiseSample(
        timed, found, parts, lambda counts: {"scenario": [{"repeats": n} for n in counts]}
    )
