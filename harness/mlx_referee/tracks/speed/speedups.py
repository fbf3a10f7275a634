"""From session records to each phase's speedup and the score, with their intervals. Pure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from mlx_referee.formats.challenge import Scoring
from mlx_referee.formats.score import Change, PhaseEstimates
from mlx_referee.formats.sessions import SessionRecord, WorkerRun
from mlx_referee.stats import PairedEstimate, paired_estimate, ratio_estimate, weighted_score

Phase = Callable[[WorkerRun], list[tuple[int, float]]]
"""The tokens and seconds of each request that has this phase."""


def decode(run: WorkerRun) -> list[tuple[int, float]]:
    return [(r.output_tokens - 1, r.decode_seconds) for r in run.requests if r.decode_seconds]


def prefill(run: WorkerRun) -> list[tuple[int, float]]:
    """Work that one request put off into decode, the prefill-only ones put off for good."""
    deferred = max(request.deferred_seconds for request in run.requests)
    return [(r.prompt_tokens, r.prefill_seconds + deferred) for r in run.requests]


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


def speedups_of(rules: Scoring, sessions: Sequence[SessionRecord]) -> Speedups:
    decoding, prefilling = _estimate(decode, sessions), _estimate(prefill, sessions)
    weights = {"decode_weight": rules.decode_weight, "prefill_weight": rules.prefill_weight}
    pairs = zip(decoding.session_speedups, prefilling.session_speedups, strict=True)
    scores = tuple(weighted_score(*pair, **weights) for pair in pairs)
    return Speedups(decoding, prefilling, scores, _paired(scores, sessions))


def headline(phase: Phase, runs: Sequence[WorkerRun]) -> float:
    """Seconds per token. Geometric, so that the two sides' ratio is the interval's centre."""
    return geometric_mean(_seconds_per_token(phase, run) for run in runs)


def _seconds_per_token(phase: Phase, run: WorkerRun) -> float:
    return sum(seconds for _, seconds in phase(run)) / sum(tokens for tokens, _ in phase(run))


def _paired(ratios: Sequence[float], sessions: Sequence[SessionRecord]) -> PairedEstimate:
    return paired_estimate(ratios, [s.shard for s in sessions], [s.first for s in sessions])


def _estimate(phase: Phase, sessions: Sequence[SessionRecord]) -> PhaseEstimates:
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
