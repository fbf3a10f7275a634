"""What both timed tracks do to make their totals, and to estimate from them. Pure."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np

from mlx_referee.contest.tracks.runtimes.noise import noise_source, source_by_spread, spread_of
from mlx_referee.formats import scales
from mlx_referee.formats.records import NoiseSource, Records, SessionRecord
from mlx_referee.formats.timings import Schedule
from mlx_referee.formats.totals import Jitter, TimedFigures
from mlx_referee.measure.speedups import estimate_speedups, weighted_seconds_per_token
from mlx_referee.stats import PairedEstimate, paired_estimate


class SessionCounts(NamedTuple):
    """The fields of `TimedFigures` that a run's sessions give with no estimate."""

    sessions: int
    schedule: Schedule
    waited_seconds: float
    unsettled_sessions: int

    @classmethod
    def of(cls, sessions: Sequence[SessionRecord]) -> "SessionCounts":
        waits = [session.settling for session in sessions if session.settling]
        return cls(
            sessions=len(sessions),
            schedule=sessions[0].schedule,
            waited_seconds=sum(wait.waited_seconds for wait in waits),
            unsettled_sessions=sum(wait.slow or wait.throttled for wait in waits),
        )


def timed_figures(records: Records, weights: Mapping[str, float]) -> dict[str, Any]:
    """Return the fields of `TimedFigures` that both tracks fill in alike."""
    sessions = records.sessions
    margin = None
    jitter = None
    if records.setup.shard:
        baseline = [weighted_seconds_per_token(each.baseline, weights) for each in sessions]
        candidate = [weighted_seconds_per_token(each.candidate, weights) for each in sessions]
        jitter = Jitter(
            baseline_seconds=geometric_mean(baseline),
            baseline_spread=spread_of(baseline),
            candidate_spread=spread_of(candidate),
        )
    else:
        exact = estimate_speedups(sessions, weights).overall.estimate.margin
        noisy_from = math.asinh(records.setup.challenge.score.max_half_width)
        margin = scales.SCORE_MARGIN.round(exact, bar=noisy_from)
    return {
        "margin": margin,
        "jitter": jitter,
        "peak_ram_gb": max(session.candidate.peak_ram_gb for session in sessions),
        **SessionCounts.of(sessions)._asdict(),
    }


def noise_source_of_sessions(
    sessions: Sequence[SessionRecord], weights: Mapping[str, float]
) -> NoiseSource:
    return noise_source(
        baseline=[weighted_seconds_per_token(each.baseline, weights) for each in sessions],
        candidate=[weighted_seconds_per_token(each.candidate, weights) for each in sessions],
    )


def has_planned_totals(records: Records, kind: type[TimedFigures]) -> bool:
    """Check for the totals of exactly this run's sessions, on this run's inputs."""
    figures = records.figures(kind)
    if records.sessions or len(figures) != len(records.totals):
        return False
    counts = {
        totals.shard: own.sessions for totals, own in zip(records.totals, figures, strict=True)
    }
    sharded = records.setup.shard is not None
    return (
        counts == Counter(records.planned_sessions().values())
        and all(totals.digests == records.setup.digests for totals in records.totals)
        and all((own.jitter if sharded else own.margin) is not None for own in figures)
    )


def mean_over_sessions(shards: Sequence[TimedFigures], values: Sequence[float]) -> float:
    """Return the mean of a figure, of which `values` has each shard's own mean."""
    return float(np.average(values, weights=[shard.sessions for shard in shards]))


def geometric_mean_over_sessions(shards: Sequence[TimedFigures], values: Sequence[float]) -> float:
    if len(shards) == 1:  # a logarithm and back would change the last digits
        return values[0]
    return math.exp(mean_over_sessions(shards, [math.log(value) for value in values]))


def estimate_from_totals(
    shards: Sequence[TimedFigures], ratios: Sequence[float], margin: float | None
) -> PairedEstimate:
    """Estimate a speedup from each shard's own.

    Over several machines, the interval depends only on their means and their counts of sessions.
    One machine has to give its `margin`, or else the interval says nothing.
    """
    if len(shards) > 1:
        counts = [shard.sessions for shard in shards]
        machines = np.repeat(np.arange(len(shards)), counts)
        return paired_estimate(np.repeat(ratios, counts).tolist(), machines.tolist())
    if margin is None:
        return PairedEstimate(ratios[0], (0, math.inf))
    return PairedEstimate.with_margin(ratios[0], margin)


def noise_source_of_totals(shards: Sequence[TimedFigures], scores: Sequence[float]) -> NoiseSource:
    """Pool how far each side's times spread, within the shards and between them."""
    jitters = [shard.jitter for shard in shards if shard.jitter]
    if len(jitters) < 2:
        return "unknown"
    counts = np.array([shard.sessions for shard in shards])
    baseline_means = np.log([jitter.baseline_seconds for jitter in jitters])

    def pooled(means: Any, spreads: list[float]) -> float:
        between = counts * np.square(means - np.average(means, weights=counts))
        within = (counts - 1) * np.square(spreads)
        return math.sqrt((between + within).sum() / (counts.sum() - 1))

    candidate_means = baseline_means - np.log(scores)
    return source_by_spread(
        sessions=int(counts.sum()),
        baseline=pooled(baseline_means, [jitter.baseline_spread for jitter in jitters]),
        candidate=pooled(candidate_means, [jitter.candidate_spread for jitter in jitters]),
    )
