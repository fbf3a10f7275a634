"""A generate challenge's rules, and a score's figures, gates and floors, in words."""

from mlx_referee.contest.tracks.generate.totals import weights_of
from mlx_referee.contest.tracks.model_row import model_row
from mlx_referee.contest.tracks.runtimes.summary import (
    fidelity_rows,
    hidden_failure_rows,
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
    return [
        model_row(challenge.model),
        *(
            Row(f"Scenario {each.name}", f"{weights[each.name]:.0%} of the score; {each.shape}")
            for each in challenge.scenario
        ),
        Row(
            "Formula", "the weighted geometric mean of the scenarios' speedups, in whole wall time"
        ),
    ]


def summarise(score: Score) -> list[Row]:
    metrics = score.metrics
    assert isinstance(metrics, GenerateMetrics)
    if score.failed_on_hidden_data and score.estimates is None:
        return hidden_failure_rows(score)
    return [
        *sampling_rows(metrics.sampling, score.gates.correctness),
        *fidelity_rows(metrics.fidelity, score.gates.fidelity),
        *question_rows(score, metrics),
        *(row for scenario in metrics.scenarios for row in _scenario_rows(scenario)),
        *settling_rows(score),
        *([Row("Peak RAM", f"{metrics.peak_ram_gb:g} GB")] if metrics.peak_ram_gb else []),
    ]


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
    before, after, name = scenario.baseline, scenario.candidate, scenario.name

    def change(key: str) -> str:
        return f"{_milliseconds(getattr(before, key))} → {_milliseconds(getattr(after, key))} ms"

    rates = f"{before.tokens_per_second:,.1f} → {after.tokens_per_second:,.1f} tok/s"
    speed = f"{_ratio(scenario.speedup)}, {rates}"
    if None not in (before.peak_ram_gb, after.peak_ram_gb):
        speed += f", {before.peak_ram_gb:g} → {after.peak_ram_gb:g} GB"
    latency = "; ".join(
        f"{label} {change(key)}"
        for label, key in _LATENCIES.items()
        if None not in (getattr(before, key), getattr(after, key))
    )
    rows = [_floored(name, speed, scenario.speedup), Row(f"{name}: latency", latency)]
    for label, found in (
        ("first token", scenario.first_token),
        ("between tokens", scenario.between_tokens),
    ):
        if found.floor:
            rows.append(_floored(f"{name}: {label}", _ratio(found), found))
    return rows


def _floored(name: str, text: str, found: Speedup) -> Row:
    if not found.floor:
        return Row(name, text)
    floor = f"; floor {found.floor:g}×"
    if found.passed_floor and found.ratio < found.floor:
        floor += ", which the interval reaches. An official run needs the estimate itself to"
    return Row(name, text + floor, outcome_of(found.passed_floor))


def _ratio(found: Speedup) -> str:
    if found.ci95 is None:
        return f"{found.ratio:.2f}×"
    return f"{found.ratio:.3f}× ({found.ci95[0]:.3f} to {found.ci95[1]:.3f})"


def _milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:,.0f}" if seconds >= 0.1 else f"{1000 * seconds:.1f}"
