"""A draft challenge's rules, and a score's figures, in words."""

from mlx_referee.contest.tracks.model_row import model_row
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.score import DraftMetrics, Row, Score

SHOWN_POSITIONS = 8


def describe(challenge: Challenge) -> list[Row]:
    rules = challenge.draft
    return [
        model_row(challenge.model),
        Row(
            "Lengths",
            f"prompts of up to {rules.prompt_tokens:,} tokens, continuations of up to"
            f" {rules.continuation_tokens:,}, drafts of up to {rules.max_draft_tokens}",
        ),
        Row(
            "Formula",
            f"(tau - {rules.floor:g}) / {rules.ceiling - rules.floor:g}, from 0 to 1, where tau is"
            " the tokens gained for each step of the model",
        ),
    ]


def summarise(score: Score) -> list[Row]:
    metrics = score.metrics
    assert isinstance(metrics, DraftMetrics)
    review = Row("Review", "the four checks", score.gates.review)
    if metrics.tau is None or metrics.tau_ci95 is None or metrics.acceptance is None:
        return [review]
    low, high = metrics.tau_ci95
    shares = " ".join(f"{share:.0%}" for share in metrics.acceptance[:SHOWN_POSITIONS])
    return [
        Row("Tau", f"{metrics.tau:.3f} ({low:.3f} to {high:.3f}) tokens a step"),
        Row("Scale", f"0 at a tau of {metrics.tau_floor:g}, and 1 at {metrics.tau_ceiling:g}"),
        Row("Accepted by position", shares),
        Row(
            "Requests",
            f"{metrics.step_count:,} in {metrics.conversation_count:,} conversations,"
            f" {metrics.failed_request_count:,} failed",
        ),
        Row(
            "Latency",
            f"median {metrics.latency_p50_seconds:g} s, 95% {metrics.latency_p95_seconds:g} s,"
            f" longest {metrics.latency_max_seconds:g} s",
        ),
        Row("CPU time", f"{metrics.cpu_seconds_per_token:g} s for each drafted token"),
        Row("Peak RAM", f"{metrics.peak_ram_gb:g} GB"),
        review,
    ]
