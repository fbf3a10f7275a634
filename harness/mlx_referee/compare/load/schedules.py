"""Says when each request is due, and turns what came of a schedule into its record."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace

from mlx_referee.formats.load import Latencies, LoadRun
from mlx_referee.formats.types import SIDES, Side
from mlx_referee.measure.scenarios.turns import TurnResult
from mlx_referee.stats import significant

LEAD_IN_SECONDS = 0.3
"""Nothing is due sooner, so that no request waits for the side to wake and set up its loop."""
REQUESTS_TO_READ = 4
"""How many of a schedule's replies are kept for the check of timed text."""
_INSTANT = 1e-6


def draw_arrivals(rate: float, requests: int, chance: random.Random) -> list[float]:
    """Draw Poisson arrivals, given their number. So even a short schedule has the very rate."""
    later = sorted(chance.uniform(0, requests / rate) for _ in range(requests - 1))
    return [LEAD_IN_SECONDS + seconds for seconds in (0, *later)]


def latencies_of(result: TurnResult) -> Latencies:
    due = result.task.due_seconds
    arrivals = [each.arrivals for each in result.completions]
    last_token = max(start + times[-1] for start, times in zip(due, arrivals, strict=True))
    gaps = [(times[-1] - times[0]) / (len(times) - 1) for times in arrivals]
    return Latencies(
        seconds=_stored(last_token - due[0]),
        first_token_seconds=tuple(_stored(times[0]) for times in arrivals),
        between_tokens_seconds=tuple(map(_stored, gaps)),
    )


def _stored(seconds: float) -> float:
    return significant(max(seconds, _INSTANT), 5)


def load_runs(
    rates: Sequence[float], results: Mapping[Side, Sequence[TurnResult]]
) -> tuple[LoadRun, ...]:
    """Take a session's results, among which is a schedule for each of the rates, in that order."""
    by_base = _scheduled_latencies(results["baseline"])
    by_head = _scheduled_latencies(results["candidate"])
    return tuple(
        LoadRun(rate=rate, baseline=baseline, candidate=candidate)
        for rate, baseline, candidate in zip(rates, by_base, by_head, strict=True)
    )


def _scheduled_latencies(results: Sequence[TurnResult]) -> list[Latencies]:
    return [latencies_of(each) for each in results if each.task.due_seconds]


def with_few_replies(results: Mapping[Side, Sequence[TurnResult]]) -> dict[Side, list[TurnResult]]:
    """Keep the same few of each schedule's replies on both sides, since reading all takes long."""
    kept: dict[Side, list[TurnResult]] = {side: [] for side in SIDES}
    for baseline, candidate in zip(results["baseline"], results["candidate"], strict=True):
        streams: Sequence[int] = range(len(baseline.completions))
        if baseline.task.due_seconds:
            streams = sorted(random.sample(streams, min(REQUESTS_TO_READ, len(streams))))
        for side, result in zip(SIDES, (baseline, candidate), strict=True):
            completions = [result.completions[stream] for stream in streams]
            kept[side].append(replace(result, completions=completions))
    return kept
