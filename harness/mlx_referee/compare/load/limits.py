"""Judges one rate by the limits on the two latencies. Pure."""

import math
from collections.abc import Sequence

from mlx_referee.formats.load import Latencies, LoadLimits, LoadRun, LoadVerdict
from mlx_referee.stats import paired_estimate

SHARE_TO_KEEP = 0.9
"""A side keeps the limits if this share of its requests is within both."""
LEAST_SESSIONS_TO_FAIL = 4
"""Near a limit, a worker's luck can put all of its requests on one side of it. Fewer sessions than
this would too often agree by chance."""


def share_within(sides: Sequence[Latencies], limits: LoadLimits) -> float:
    longest_wait = limits.first_token_seconds or math.inf
    longest_gap = limits.between_tokens_seconds or math.inf
    within = [
        wait <= longest_wait and gap <= longest_gap
        for side in sides
        for wait, gap in zip(side.first_token_seconds, side.between_tokens_seconds, strict=True)
    ]
    return sum(within) / len(within)


def judge_limits(runs: Sequence[LoadRun], limits: LoadLimits, confidence: float) -> LoadVerdict:
    """Fail HEAD if BASE keeps the limits, and HEAD is proven both to miss them and to do worse.

    Requests in one queue are late together, so it is sessions that count as the evidence.
    """
    if not limits.are_set:
        return "no limits"
    if share_within([run.candidate for run in runs], limits) >= SHARE_TO_KEEP:
        return "passed"
    if share_within([run.baseline for run in runs], limits) < SHARE_TO_KEEP:
        return "already missed"
    if len(runs) < LEAST_SESSIONS_TO_FAIL:
        return "unclear"
    by_base = [share_within([run.baseline], limits) for run in runs]
    by_head = [share_within([run.candidate], limits) for run in runs]
    gains = [head - base for base, head in zip(by_base, by_head, strict=True)]
    misses = _highest_mean(by_head, confidence) < SHARE_TO_KEEP
    return "failed" if misses and _highest_mean(gains, confidence) < 0 else "unclear"


def _highest_mean(values: Sequence[float], confidence: float) -> float:
    """Return the top of the mean's t interval. The estimator works on logarithms."""
    estimate = paired_estimate([math.exp(value) for value in values], confidence=confidence)
    return math.log(estimate.ci95[1])
