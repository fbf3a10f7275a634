"""A speed score's figures, gates and floors, in words."""

from mlx_referee.contest.tracks.model_row import model_row
from mlx_referee.contest.tracks.runtimes.summary import (
    fidelity_rows,
    hidden_failure_rows,
    question_rows,
    settling_rows,
)
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.score import Row, Score, SpeedMetrics, outcome_of
from mlx_referee.formats.timings import PhaseEstimates


def describe(challenge: Challenge) -> list[Row]:
    plan, rules = challenge.official, challenge.score
    most = challenge.gpu_rounds * plan.sessions
    on_gpu = f", or up to {most} on a GPU" if most > plan.sessions else ""
    return [
        model_row(challenge.model),
        Row(
            "Lengths",
            f"{challenge.workload.prompt_tokens:,} prompt tokens, then {plan.decode_tokens:,}"
            f" decoded, in {plan.sessions} sessions{on_gpu}",
        ),
        Row(
            "Formula",
            f"decode speedup^{rules.decode_weight:g} × prefill speedup^{rules.prefill_weight:g}",
        ),
    ]


def summarise(score: Score) -> list[Row]:
    metrics, estimates = score.metrics, score.estimates
    assert isinstance(metrics, SpeedMetrics)
    if score.failed_on_hidden_data and estimates is None:
        return hidden_failure_rows(score)
    count = metrics.checked_steps
    steps = "" if count is None else f"{count:,} {'step' if count == 1 else 'steps'} right"
    if steps and score.gates.correctness == "failed":
        steps += " before the failure"
    return [
        Row("Correctness", steps, score.gates.correctness),
        *fidelity_rows(metrics.fidelity, score.gates.fidelity),
        *question_rows(score, metrics),
        *_phase(
            "Decode",
            estimates.decode if estimates else None,
            (metrics.baseline_decode_seconds_per_token, metrics.decode_seconds_per_token),
            metrics.decode_speedup_floor,
            metrics.passed_decode_speedup_floor,
            score,
        ),
        *_phase(
            "Prefill",
            estimates.prefill if estimates else None,
            (metrics.baseline_prefill_seconds_per_token, metrics.prefill_seconds_per_token),
            metrics.prefill_speedup_floor,
            metrics.passed_prefill_speedup_floor,
            score,
        ),
        *settling_rows(score),
        *_deferred_row(metrics.deferred_prefill_seconds),
        *([Row("Peak RAM", f"{metrics.peak_ram_gb:g} GB")] if metrics.peak_ram_gb else []),
    ]


def _deferred_row(seconds: float | None) -> list[Row]:
    if not seconds:
        return []
    text = f"{seconds:g} s of a slow first decode step also counts in each prefill"
    return [Row("Deferred work", text)]


def _phase(
    name: str,
    estimate: PhaseEstimates | None,
    seconds: tuple[float | None, float | None],
    floor: float,
    passed: bool | None,
    score: Score,
) -> list[Row]:
    rule = f"at least {floor:g}×"
    before, after = seconds
    if estimate is None or before is None or after is None:
        return [Row(f"{name} floor", rule, outcome_of(passed))]
    ratio, (low, high) = estimate.paired.ratio, estimate.paired.ci95
    if passed and ratio < floor:
        rule += f"; unofficial runs pass if the interval reaches that, and it ends at {high:.3f}×"
    elif passed is None and score.digests and score.digests.rival:
        rule = "none applies against a rival"
    elif passed is None:
        rule += "; too noisy to tell"
    rates = f"{1 / before:,.1f} → {1 / after:,.1f} tok/s"
    return [
        Row(name, f"{ratio:.3f}× ({low:.3f} to {high:.3f}), {rates}"),
        Row(f"{name} floor", rule, outcome_of(passed)),
    ]
