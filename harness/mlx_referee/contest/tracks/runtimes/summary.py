"""The gates of a timed run, in words."""

from mlx_referee.formats.score import FidelityMetrics, Row, RuntimeMetrics, Score
from mlx_referee.formats.types import Outcome


def hidden_failure_rows(score: Score) -> list[Row]:
    """Show the gates that a failure's code speaks of. The public gate's figures would mislead."""
    gates = score.gates
    outcomes = {
        "Correctness": gates.correctness,
        "Fidelity": gates.fidelity,
        "First token": gates.first_token,
        "Semantic": gates.semantic,
    }
    if score.failure and score.failure.gate == "floor":
        outcomes["Floors"] = "failed"
    hidden = [
        Row(name, "on hidden data, which shows no figures", outcome)
        for name, outcome in outcomes.items()
        if outcome != "skipped"
    ]
    return [Row("Public gate", "on the public data", "passed"), *hidden]


def fidelity_rows(found: FidelityMetrics | None, outcome: Outcome) -> list[Row]:
    if found is None:
        text = "not measured" if outcome == "skipped" else "this result records no figure"
        return [Row("Fidelity", text, outcome)]
    kind = "mean" if found.rule == "budget" else "largest"
    text = (
        f"{kind} logit error {found.error:g}; the baseline's is {found.baseline_error:g}, and the"
        f" limit {found.allowed_error:g}"
    )
    rows = [Row("Fidelity", text, outcome)]
    if found.lengths_checked and outcome == "passed":
        rows.append(Row("Other lengths", f"{found.lengths_checked}, drawn for this run", outcome))
    if skipped := found.lengths_skipped:
        text = f"{skipped} of {skipped + found.lengths_checked}, which the baseline could not do"
        rows.append(Row("Other lengths", text, "skipped"))
    return rows


def question_rows(score: Score, metrics: RuntimeMetrics) -> list[Row]:
    first_token = ""
    if metrics.gpqa_ttft_case_count is not None:
        first_token = (
            f"{metrics.gpqa_ttft_pass_count} of {metrics.gpqa_ttft_case_count} accepted,"
            f" median {metrics.gpqa_ttft_p50_seconds:g} s"
        )

    answered = score.gates.short_answers == "passed"
    if answered:  # giving answers passes nothing: the next row judges them
        answers = Row("Short answers", "collected, and kept private")
    else:
        answers = Row("Short answers", "", score.gates.short_answers)

    semantic = ""
    if metrics.semantic_gpqa_case_count is not None:
        semantic = f"{metrics.semantic_gpqa_pass_count} of {metrics.semantic_gpqa_case_count} match"
    elif answered:
        semantic = "the short answers were not judged"
    return [
        Row("First token", first_token, score.gates.first_token),
        answers,
        Row("Semantic", semantic, score.gates.semantic),
    ]


def peak_ram_rows(metrics: RuntimeMetrics) -> list[Row]:
    if not metrics.peak_ram_gb:
        return []
    return [Row("Peak RAM", f"{metrics.peak_ram_gb:g} GB")]


def settling_rows(score: Score) -> list[Row]:
    found = score.estimates
    if found is None or not (found.waited_seconds or found.unsettled_sessions):
        return []
    rounded = "at least " if score.digests and score.digests.bundle else ""
    parts = []
    if found.waited_seconds:
        parts.append(f"waited {rounded}{found.waited_seconds:,.0f} s for a slow or hot machine")
    if found.unsettled_sessions:
        machine = "it" if parts else "the machine"
        parts.append(
            f"{machine} had not settled in {rounded}{found.unsettled_sessions} of {found.sessions}"
            " sessions, which count all the same"
        )
    return [Row("Drift", "; ".join(parts))]
