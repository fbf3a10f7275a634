"""From sessions to each phase's or scenario's speedup and the score, with intervals. Pure."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean, median
from typing import Protocol

from mlx_referee.formats.timings import (
    Bootstrap,
    Change,
    PhaseEstimates,
    ScenarioRun,
    SideFigures,
    WorkerRun,
)
from mlx_referee.stats import (
    PairedEstimate,
    paired_estimate,
    ratio_estimate,
    significant,
    weighted_score,
)

Phase = Callable[[WorkerRun], list[tuple[int, float]]]
"""The tokens and seconds of each request that has this phase."""


class Paired(Protocol):
    """A session, whether just measured or read from its record."""

    @property
    def shard(self) -> int: ...
    @property
    def first(self) -> str: ...
    @property
    def baseline(self) -> WorkerRun: ...
    @property
    def candidate(self) -> WorkerRun: ...


def decode(run: WorkerRun) -> list[tuple[int, float]]:
    return [(r.output_tokens - 1, r.decode_seconds) for r in run.requests if r.decode_seconds]


def prefill(run: WorkerRun) -> list[tuple[int, float]]:
    """Add work that was put off into decode to every prefill, also those with no decode."""
    charge = deferred(run)
    return [(r.prompt_tokens, r.prefill_seconds + charge) for r in run.requests]


def deferred(run: WorkerRun) -> float:
    return max(request.deferred_seconds for request in run.requests)


@dataclass(frozen=True)
class Scored:
    session_scores: tuple[float, ...]
    score: PairedEstimate

    @property
    def half_width(self) -> float:
        """Of the score's interval, as a share of the score."""
        low, high = self.score.ci95
        return (high - low) / 2 / self.score.ratio

    @property
    def change(self) -> Change:
        low, high = self.score.ci95
        return "faster" if low > 1 else "slower" if high < 1 else "unclear"


@dataclass(frozen=True)
class Speedups(Scored):
    decode: PhaseEstimates
    prefill: PhaseEstimates


@dataclass(frozen=True)
class ScenarioSpeedups(Scored):
    parts: Mapping[str, tuple[float, ...]]
    """Each scenario's speedup in each session."""


def scenario_speedups(sessions: Sequence[Paired], weights: Mapping[str, float]) -> ScenarioSpeedups:
    """Estimate the speedups.

    A session draws its own texts and noise, so the interval covers a drafter's luck too.
    """
    parts = {name: scenario_ratios(sessions, name, "seconds") for name in weights}
    scores = tuple(
        math.prod(map(math.pow, ratios, weights.values()))
        for ratios in zip(*parts.values(), strict=True)
    )
    return ScenarioSpeedups(scores, paired(scores, sessions), parts)


def scenario_ratios(sessions: Sequence[Paired], name: str, figure: str) -> tuple[float, ...]:
    """Return a figure of the baseline's over the candidate's, for each session."""
    sides = [(scenario_run(s.baseline, name), scenario_run(s.candidate, name)) for s in sessions]
    return tuple(getattr(ours, figure) / getattr(theirs, figure) for ours, theirs in sides)


def scenario_run(run: WorkerRun, name: str) -> ScenarioRun:
    return next(scenario for scenario in run.scenarios if scenario.name == name)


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


def speedups_of(sessions: Sequence[Paired], weights: Mapping[str, float]) -> Speedups:
    decoding, prefilling = _estimate(decode, sessions), _estimate(prefill, sessions)
    pairs = zip(decoding.session_speedups, prefilling.session_speedups, strict=True)
    scores = tuple(weighted_score(*pair, **weights) for pair in pairs)
    return Speedups(scores, paired(scores, sessions), decoding, prefilling)


def headline(phase: Phase, runs: Sequence[WorkerRun]) -> float:
    """Return seconds per token, as a geometric mean: the sides' ratio is then the speedup."""
    return geometric_mean(_seconds_per_token(phase, run) for run in runs)


def _seconds_per_token(phase: Phase, run: WorkerRun) -> float:
    return sum(seconds for _, seconds in phase(run)) / sum(tokens for tokens, _ in phase(run))


def paired(ratios: Sequence[float], sessions: Sequence[Paired]) -> PairedEstimate:
    return paired_estimate(ratios, [s.shard for s in sessions], [s.first for s in sessions])


def _estimate(phase: Phase, sessions: Sequence[Paired]) -> PhaseEstimates:
    speedups = tuple(
        _seconds_per_token(phase, session.baseline) / _seconds_per_token(phase, session.candidate)
        for session in sessions
    )
    current = [[tokens / seconds for tokens, seconds in phase(s.candidate)] for s in sessions]
    control = [[tokens / seconds for tokens, seconds in phase(s.baseline)] for s in sessions]
    return PhaseEstimates(
        session_speedups=speedups,
        paired=paired(speedups, sessions),
        bootstrap=Bootstrap(**vars(ratio_estimate(current, control)), recomputed=True),
    )
