"""A speed score's figures, gates and floors, in words."""

from dataclasses import dataclass

from mlx_referee.contest.tracks.model_row import model_row
from mlx_referee.contest.tracks.runtimes.summary import (
    fidelity_rows,
    hidden_failure_rows,
    peak_ram_rows,
    question_rows,
    settling_rows,
)
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.score import Row, Score, SpeedMetrics, outcome_of
from mlx_referee.formats.timings import PhaseEstimates


@dataclass(frozen=True, kw_only=True)
class _PhaseFigures:
    """What a score says about prefill or about decode. The seconds are for one token."""

    name: str
    estimate: PhaseEstimates | None
    baseline_seconds: float | None
    candidate_seconds: float | None
    floor: float
    passed_floor: bool | None


def describe(challenge: Challenge) -> list[Row]:
    plan = challenge.official
    lengths = (
        f"{challenge.workload.prompt_tokens:,} prompt tokens, then {plan.decode_tokens:,}"
        f" decoded, in {plan.sessions} sessions"
    )
    gpu_sessions = challenge.gpu_rounds * plan.sessions
    if gpu_sessions > plan.sessions:
        lengths += f", or up to {gpu_sessions} on a GPU"
    rules = challenge.score
    formula = f"decode speedup^{rules.decode_weight:g} × prefill speedup^{rules.prefill_weight:g}"
    return [model_row(challenge.model), Row("Lengths", lengths), Row("Formula", formula)]


def summarise(score: Score) -> list[Row]:
    metrics = score.metrics
    assert isinstance(metrics, SpeedMetrics)
    estimates = score.estimates
    if score.failed_on_hidden_data and estimates is None:
        return hidden_failure_rows(score)
    decode = _PhaseFigures(
        name="Decode",
        estimate=estimates.decode if estimates else None,
        baseline_seconds=metrics.baseline_decode_seconds_per_token,
        candidate_seconds=metrics.decode_seconds_per_token,
        floor=metrics.decode_speedup_floor,
        passed_floor=metrics.passed_decode_speedup_floor,
    )
    prefill = _PhaseFigures(
        name="Prefill",
        estimate=estimates.prefill if estimates else None,
        baseline_seconds=metrics.baseline_prefill_seconds_per_token,
        candidate_seconds=metrics.prefill_seconds_per_token,
        floor=metrics.prefill_speedup_floor,
        passed_floor=metrics.passed_prefill_speedup_floor,
    )
    return [
        _correctness_row(score, metrics.checked_steps),
        *fidelity_rows(metrics.fidelity, score.gates.fidelity),
        *question_rows(score, metrics),
        *_phase_rows(score, decode),
        *_phase_rows(score, prefill),
        *settling_rows(score),
        *_deferred_rows(metrics.deferred_prefill_seconds),
        *peak_ram_rows(metrics),
    ]


def _correctness_row(score: Score, checked_steps: int | None) -> Row:
    outcome = score.gates.correctness
    if checked_steps is None:
        return Row("Correctness", "", outcome)
    noun = "step" if checked_steps == 1 else "steps"
    text = f"{checked_steps:,} {noun} right"
    if outcome == "failed":
        text += " before the failure"
    return Row("Correctness", text, outcome)


def _deferred_rows(seconds: float | None) -> list[Row]:
    if not seconds:
        return []
    text = f"{seconds:g} s of a slow first decode step also counts in each prefill"
    return [Row("Deferred work", text)]


def _phase_rows(score: Score, phase: _PhaseFigures) -> list[Row]:
    rule = f"at least {phase.floor:g}×"
    outcome = outcome_of(phase.passed_floor)
    if phase.estimate is None or phase.baseline_seconds is None or phase.candidate_seconds is None:
        return [Row(f"{phase.name} floor", rule, outcome)]
    ratio = phase.estimate.paired.ratio
    low, high = phase.estimate.paired.ci95
    if phase.passed_floor and ratio < phase.floor:
        rule += f"; unofficial runs pass if the interval reaches that, and it ends at {high:.3f}×"
    elif phase.passed_floor is None and score.digests and score.digests.rival:
        rule = "none applies against a rival"
    elif phase.passed_floor is None:
        rule += "; too noisy to tell"
    rates = f"{1 / phase.baseline_seconds:,.1f} → {1 / phase.candidate_seconds:,.1f} tok/s"
    return [
        Row(phase.name, f"{ratio:.3f}× ({low:.3f} to {high:.3f}), {rates}"),
        Row(f"{phase.name} floor", rule, outcome),
    ]
