"""A generate challenge's rules, and a score's figures, gates and floors, in words."""

from mlx_referee.contest.tracks.generate.totals import weights_of
from mlx_referee.contest.tracks.model_row import model_row
from mlx_referee.contest.tracks.runtimes.summary import (
    fidelity_rows,
    hidden_failure_rows,
    peak_ram_rows,
    question_rows,
    settling_rows,
)
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.records import Sampling
from mlx_referee.formats.score import (
    GenerateMetrics,
    Row,
    ScenarioMetrics,
    Score,
    Speedup,
    outcome_of,
)
from mlx_referee.formats.types import Outcome

_LATENCIES = {
    "first token": "first_token_seconds",
    "between tokens": "between_tokens_p50_seconds",
    "99th percentile": "between_tokens_p99_seconds",
    "longest gap": "longest_gap_seconds",
    "reader's pace": "reader_pace_seconds",
}


def describe(challenge: Challenge) -> list[Row]:
    weights = weights_of(challenge)
    rows = [model_row(challenge.model)]
    for scenario in challenge.scenario:
        text = f"{weights[scenario.name]:.0%} of the score; {scenario.shape}"
        rows.append(Row(f"Scenario {scenario.name}", text))
    formula = "the weighted geometric mean of the scenarios' speedups, in whole wall time"
    rows.append(Row("Formula", formula))
    return rows


def summarise(score: Score) -> list[Row]:
    metrics = score.metrics
    assert isinstance(metrics, GenerateMetrics)
    if score.failed_on_hidden_data and score.estimates is None:
        return hidden_failure_rows(score)
    rows = sampling_rows(metrics.sampling, score.gates.correctness)
    rows += fidelity_rows(metrics.fidelity, score.gates.fidelity)
    rows += question_rows(score, metrics)
    for scenario in metrics.scenarios:
        rows += _scenario_rows(scenario)
    rows += settling_rows(score)
    rows += peak_ram_rows(metrics)
    return rows


def sampling_rows(found: Sampling | None, outcome: Outcome) -> list[Row]:
    if found is None:
        return [Row("Correctness", "tokens against the reference's samples", outcome)]
    text = (
        f"{found.other_tokens:,} of {found.tokens:,} tokens differ from the reference's sample; the"
        f" baseline has {found.baseline_other_tokens:,}, and the limit is"
        f" {found.allowed_other_tokens:,}"
    )
    return [Row("Correctness", text, outcome)]


def _scenario_rows(scenario: ScenarioMetrics) -> list[Row]:
    rows = [
        _row_with_floor(scenario.name, _speed_text(scenario), scenario.speedup),
        Row(f"{scenario.name}: latency", _latency_text(scenario)),
    ]
    latencies = {"first token": scenario.first_token, "between tokens": scenario.between_tokens}
    for label, speedup in latencies.items():
        if speedup.floor:
            rows.append(_row_with_floor(f"{scenario.name}: {label}", _ratio_text(speedup), speedup))
    return rows


def _speed_text(scenario: ScenarioMetrics) -> str:
    baseline = scenario.baseline
    candidate = scenario.candidate
    rates = f"{baseline.tokens_per_second:,.1f} → {candidate.tokens_per_second:,.1f} tok/s"
    text = f"{_ratio_text(scenario.speedup)}, {rates}"
    if baseline.peak_ram_gb is not None and candidate.peak_ram_gb is not None:
        text += f", {baseline.peak_ram_gb:g} → {candidate.peak_ram_gb:g} GB"
    return text


def _latency_text(scenario: ScenarioMetrics) -> str:
    parts = []
    for label, key in _LATENCIES.items():
        baseline = getattr(scenario.baseline, key)
        candidate = getattr(scenario.candidate, key)
        if baseline is not None and candidate is not None:
            parts.append(f"{label} {_milliseconds(baseline)} → {_milliseconds(candidate)} ms")
    return "; ".join(parts)


def _row_with_floor(name: str, text: str, speedup: Speedup) -> Row:
    if not speedup.floor:
        return Row(name, text)
    text += f"; floor {speedup.floor:g}×"
    if speedup.passed_floor and speedup.ratio < speedup.floor:
        text += ", which the interval reaches. An official run needs the estimate itself to"
    return Row(name, text, outcome_of(speedup.passed_floor))


def _ratio_text(speedup: Speedup) -> str:
    if speedup.ci95 is None:
        return f"{speedup.ratio:.2f}×"
    low, high = speedup.ci95
    return f"{speedup.ratio:.3f}× ({low:.3f} to {high:.3f})"


def _milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:,.0f}" if seconds >= 0.1 else f"{1000 * seconds:.1f}"
