"""From session records to each phase's speedup and the score, with their intervals. Pure."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Protocol

from mlx_referee.formats.timings import Change, PhaseEstimates, WorkerRun
from mlx_referee.stats import PairedEstimate, paired_estimate, ratio_estimate, weighted_score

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
class Speedups:
    decode: PhaseEstimates
    prefill: PhaseEstimates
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


def speedups_of(sessions: Sequence[Paired], weights: Mapping[str, float]) -> Speedups:
    decoding, prefilling = _estimate(decode, sessions), _estimate(prefill, sessions)
    pairs = zip(decoding.session_speedups, prefilling.session_speedups, strict=True)
    scores = tuple(weighted_score(*pair, **weights) for pair in pairs)
    return Speedups(decoding, prefilling, scores, _paired(scores, sessions))


def headline(phase: Phase, runs: Sequence[WorkerRun]) -> float:
    """Return seconds per token, as a geometric mean: the sides' ratio is then the speedup."""
    return geometric_mean(_seconds_per_token(phase, run) for run in runs)


def _seconds_per_token(phase: Phase, run: WorkerRun) -> float:
    return sum(seconds for _, seconds in phase(run)) / sum(tokens for tokens, _ in phase(run))


def _paired(ratios: Sequence[float], sessions: Sequence[Paired]) -> PairedEstimate:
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
        paired=_paired(speedups, sessions),
        bootstrap=ratio_estimate(current, control),
    )
