"""A speed score's figures, gates and floors, in words."""

from mlx_referee.formats.records import Outcome
from mlx_referee.formats.score import (
    FidelityMetrics,
    Row,
    RuntimeMetrics,
    Score,
    SpeedMetrics,
    outcome_of,
)
from mlx_referee.formats.timings import PhaseEstimates


def summarise(score: Score) -> list[Row]:
    metrics, estimates = score.metrics, score.estimates
    assert isinstance(metrics, SpeedMetrics)
    steps = f"{metrics.checked_steps:,} steps right" if metrics.checked_steps is not None else ""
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
        ),
        *_phase(
            "Prefill",
            estimates.prefill if estimates else None,
            (metrics.baseline_prefill_seconds_per_token, metrics.prefill_seconds_per_token),
            metrics.prefill_speedup_floor,
            metrics.passed_prefill_speedup_floor,
        ),
        *_deferred_row(metrics.deferred_prefill_seconds),
        *([Row("Peak RAM", f"{metrics.peak_ram_gb:g} GB")] if metrics.peak_ram_gb else []),
    ]


def fidelity_rows(found: FidelityMetrics | None, outcome: Outcome) -> list[Row]:
    if found is None:
        return [Row("Fidelity", "top logits against the golden's", outcome)]
    kind = "mean" if found.rule == "budget" else "largest"
    figures = f"{found.error:g}; the baseline's is {found.baseline_error:g}"
    rows = [
        Row(
            "Fidelity",
            f"{kind} logit error {figures}, and the limit {found.allowed_error:g}",
            outcome,
        )
    ]
    if found.lengths_checked and outcome == "passed":
        rows.append(Row("Other lengths", f"{found.lengths_checked}, drawn for this run", outcome))
    if skipped := found.lengths_skipped:
        text = f"{skipped} of {skipped + found.lengths_checked}, which the baseline could not do"
        rows.append(Row("Other lengths", text, "skipped"))
    return rows


def _deferred_row(seconds: float | None) -> list[Row]:
    text = f"{seconds or 0:g} s of a slow first decode step also counts in each prefill"
    return [Row("Deferred work", text)] if seconds else []


def question_rows(score: Score, metrics: RuntimeMetrics) -> list[Row]:
    first = semantic = ""
    if metrics.gpqa_ttft_case_count is not None:
        first = (
            f"{metrics.gpqa_ttft_pass_count} of {metrics.gpqa_ttft_case_count} accepted,"
            f" median {metrics.gpqa_ttft_p50_seconds:g} s"
        )
    if metrics.semantic_gpqa_case_count is not None:
        semantic = f"{metrics.semantic_gpqa_pass_count} of {metrics.semantic_gpqa_case_count} match"
    return [
        Row("First token", first, score.gates.first_token),
        Row("Short answers", "kept private", score.gates.short_answers),
        Row("Semantic", semantic, score.gates.semantic),
    ]


def _phase(
    name: str,
    estimate: PhaseEstimates | None,
    seconds: tuple[float | None, float | None],
    floor: float,
    passed: bool | None,
) -> list[Row]:
    floor_row = Row(f"{name} floor", f"at least {floor:g}×", outcome_of(passed))
    before, after = seconds
    if estimate is None or before is None or after is None:
        return [floor_row]
    low, high = estimate.paired.ci95
    speedup = f"{estimate.paired.ratio:.3f}× ({low:.3f} to {high:.3f})"
    return [Row(name, f"{speedup}, {1 / before:,.1f} → {1 / after:,.1f} tok/s"), floor_row]
