"""The reader's pace on the real model: unchanged code against itself, in the example's scenarios.

The same arrival times are also judged with no head start, and as if all tokens but the first had
been held back until the end. Give a number of sessions, or take six.
"""

import sys
from collections.abc import Callable, Sequence
from statistics import fmean

import numpy as np

from benchmarks.bench import at_least, at_most
from benchmarks.generate import EXAMPLE, example_context
from mlx_referee.contest.commands.baseline import variant
from mlx_referee.contest.tracks.generate.corpus import read_corpus
from mlx_referee.contest.tracks.runtimes.rules import choose_schedule
from mlx_referee.formats.challenge import PUBLIC_GOLDEN
from mlx_referee.measure.drivers.shared_noise.driver import Texts, time_generation
from mlx_referee.measure.drivers.shared_noise.latency import Arrivals, reader_pace
from mlx_referee.measure.drivers.shared_noise.prompts import draw_programme, tokenize_corpora
from mlx_referee.stats import PairedEstimate, paired_estimate

Pace = Callable[[Arrivals, Arrivals], float]


def without_a_head_start(arrivals: Arrivals, baseline: Arrivals) -> float:
    return float(np.max((arrivals[1:] - baseline[0]) / np.arange(1, len(arrivals))))


def held_back(arrivals: Arrivals, baseline: Arrivals) -> float:
    return reader_pace(np.where(np.arange(len(arrivals)), arrivals[-1], arrivals[0]), baseline)


def speedup(
    sessions: Sequence[Texts], scenario: str, baseline_pace: Pace, candidate_pace: Pace
) -> PairedEstimate:
    ratios = []
    for texts in sessions:
        pairs = [
            (baseline.seconds, candidate.seconds)
            for baseline, candidate in zip(texts.baseline, texts.candidate, strict=True)
            if baseline.scenario == scenario
        ]
        before = fmean(baseline_pace(baseline, baseline) for baseline, _ in pairs)
        after = fmean(candidate_pace(candidate, baseline) for baseline, candidate in pairs)
        ratios.append(before / after)
    return paired_estimate(ratios)


def main(sessions: int = 6) -> bool:
    with example_context() as context, variant(context, EXAMPLE / "submission") as twin:
        (material,) = tokenize_corpora(context, read_corpus(EXAMPLE / PUBLIC_GOLDEN))
        scenarios = context.challenge.scenario
        programmes = {index: draw_programme(scenarios, material) for index in range(sessions)}
        schedule = choose_schedule(context.challenge, context.machine)
        _, texts = time_generation(
            context, context.baseline, twin, programmes, schedule, context.stint_seconds
        )
    met = []
    for name in (scenario.name for scenario in scenarios):
        same = speedup(texts, name, reader_pace, reader_pace)
        plain = speedup(texts, name, without_a_head_start, without_a_head_start)
        held = speedup(texts, name, reader_pace, held_back)
        print(f"{name}: {same.ratio:.3f} ({same.ci95[0]:.3f} to {same.ci95[1]:.3f})")
        print(f"  with no head start: {plain.ratio:.3f}")
        met.append(at_least("  unchanged, the top of the interval", same.ci95[1], 1))
        met.append(at_most("  held back", held.ratio, 0.75))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main(*map(int, sys.argv[1:])))
