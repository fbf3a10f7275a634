"""The reader's pace on the real model: unchanged code against itself, in the example's scenarios.

The same arrival times are also judged with no head start, and as if all tokens but the first had
been held back until the end.
"""

import sys
from collections.abc import Callable
from statistics import fmean

import numpy as np

from benchmarks.bench import GENERATE, at_least, at_most, example_context, with_interval
from benchmarks.completions import KeptSessions, public_corpus, time_and_keep
from mlx_referee.contest.commands.baseline import variant
from mlx_referee.measure.scenarios.latency import Arrivals, reader_pace
from mlx_referee.measure.scenarios.prompts import draw_session
from mlx_referee.stats import PairedEstimate, paired_estimate

SESSIONS = 6
PaceRule = Callable[[Arrivals, Arrivals], float]
"""Finds a reply's pace from its own arrivals and the baseline's."""


def without_a_head_start(arrivals: Arrivals, baseline: Arrivals) -> float:
    return float(np.max((arrivals[1:] - baseline[0]) / np.arange(1, len(arrivals))))


def held_back(arrivals: Arrivals, baseline: Arrivals) -> float:
    late = arrivals.copy()
    late[1:] = arrivals[-1]
    return reader_pace(late, baseline)


def speedup(
    kept: KeptSessions, scenario: str, *, baseline: PaceRule, candidate: PaceRule
) -> PairedEstimate:
    ratios = []
    for session in kept.replies:
        replies = [each for each in session if each.baseline.turn.scenario == scenario]
        before = [baseline(each.baseline.arrivals, each.baseline.arrivals) for each in replies]
        after = [candidate(each.candidate.arrivals, each.baseline.arrivals) for each in replies]
        ratios.append(fmean(before) / fmean(after))
    return paired_estimate(ratios)


def report(kept: KeptSessions, name: str) -> bool:
    unchanged = speedup(kept, name, baseline=reader_pace, candidate=reader_pace)
    at_once = speedup(kept, name, baseline=without_a_head_start, candidate=without_a_head_start)
    held = speedup(kept, name, baseline=reader_pace, candidate=held_back)
    print(f"{name}: {with_interval(unchanged)}")
    print(f"  with no head start: {at_once.ratio:.3f}")
    _, high = unchanged.ci95
    met = [
        at_least("  unchanged, the top of the interval", high, 1),
        at_most("  held back", held.ratio, 0.75),
    ]
    return all(met)


def main() -> bool:
    with example_context(GENERATE) as context, variant(context, GENERATE / "submission") as same:
        corpus = public_corpus(context)
        scenarios = context.challenge.scenario
        plans = {index: draw_session(scenarios, corpus) for index in range(SESSIONS)}
        kept = time_and_keep(context, same, plans)
    met = [report(kept, scenario.name) for scenario in scenarios]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
