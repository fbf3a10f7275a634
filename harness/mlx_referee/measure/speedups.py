"""The estimator: from sessions to each part's speedup and the score, with intervals. Pure."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean, median
from typing import Protocol

from mlx_referee.formats.timings import Change, ScenarioRun, SideFigures, WorkerRun
from mlx_referee.stats import PairedEstimate, paired_estimate, significant


class TimedSession(Protocol):
    """A `Session`, or the file that a contest stores one in."""

    @property
    def shard(self) -> int: ...
    @property
    def first(self) -> str: ...
    @property
    def baseline(self) -> WorkerRun: ...
    @property
    def candidate(self) -> WorkerRun: ...


@dataclass(frozen=True)
class EstimatedSpeedup:
    estimate: PairedEstimate
    by_session: tuple[float, ...] = ()
    """It is empty if only a run's totals are known."""

    @property
    def half_width(self) -> float:
        """Of the interval, as a share of the speedup."""
        low, high = self.estimate.ci95
        return (high - low) / 2 / self.estimate.ratio

    @property
    def change(self) -> Change:
        low, high = self.estimate.ci95
        if low > 1:
            return "faster"
        return "slower" if high < 1 else "unclear"


@dataclass(frozen=True)
class Speedups:
    overall: EstimatedSpeedup
    """The weighted geometric mean of the parts, which a contest calls the score."""
    parts: Mapping[str, EstimatedSpeedup]


def estimate_speedups(
    sessions: Sequence[TimedSession],
    weights: Mapping[str, float],
    confidence: float = 0.95,
    corrects_for_order: bool = True,
) -> Speedups:
    """Estimate the speedup of each part that `weights` names, and of the whole.

    A session draws its own texts and noise, so the intervals cover a drafter's luck too.
    """

    def estimated(ratios: Sequence[float]) -> EstimatedSpeedup:
        return estimate_ratio(ratios, sessions, confidence, corrects_for_order)

    parts = {}
    for name in weights:
        ratios = [
            session.baseline.seconds_per_token(name) / session.candidate.seconds_per_token(name)
            for session in sessions
        ]
        parts[name] = estimated(ratios)
    overall = [
        math.prod(parts[name].by_session[number] ** weight for name, weight in weights.items())
        for number in range(len(sessions))
    ]
    return Speedups(estimated(overall), parts)


def estimate_ratio(
    ratios: Sequence[float],
    sessions: Sequence[TimedSession],
    confidence: float = 0.95,
    corrects_for_order: bool = True,
) -> EstimatedSpeedup:
    """Estimate any figure of the baseline's over the candidate's, from each session's ratio."""
    estimate = paired_estimate(
        ratios,
        machines=[session.shard for session in sessions],
        orders=[session.first for session in sessions] if corrects_for_order else (),
        confidence=confidence,
    )
    return EstimatedSpeedup(estimate, tuple(ratios))


def weighted_seconds_per_token(run: WorkerRun, weights: Mapping[str, float]) -> float:
    """Return one side's time in a session. It is by the token, since sessions differ in length."""
    return math.prod(run.seconds_per_token(name) ** weight for name, weight in weights.items())


def side_figures(runs: Sequence[ScenarioRun]) -> SideFigures:
    """Sum up one side. Tokens a second is a geometric mean, so the sides' ratio is the speedup."""

    def over_sessions(key: str, summary: Callable[[list[float]], float]) -> float | None:
        values = [getattr(run, key) for run in runs]
        return None if None in values else significant(summary(values), 3)

    return SideFigures(
        tokens_per_second=geometric_mean(run.output_tokens / run.seconds for run in runs),
        first_token_seconds=significant(median(run.first_token_seconds for run in runs), 3),
        between_tokens_p50_seconds=over_sessions("between_tokens_p50_seconds", median),
        between_tokens_p99_seconds=over_sessions("between_tokens_p99_seconds", median),
        reader_pace_seconds=over_sessions("reader_pace_seconds", median),
        longest_gap_seconds=over_sessions("longest_gap_seconds", max),
        peak_ram_gb=max(run.peak_ram_gb for run in runs),
    )
