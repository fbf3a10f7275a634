"""What the records say about each gate. Pure. A gate that did not run to its end is skipped."""

from msgspec.structs import replace

from mlx_referee.errors import Code
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.records import Outcome, Records
from mlx_referee.formats.score import Gates, SpeedMetrics, outcome_of, passed_of


def gates_of(challenge: Challenge, records: Records, sessions_complete: bool) -> Gates:
    benchmark = records.benchmark
    if benchmark is None or benchmark.public_gate is None:
        return Gates()
    failed = benchmark.failure.gate if benchmark.failure else None
    if failed in ("correctness", "fidelity"):
        return Gates(correctness="failed", fidelity="failed" if failed == "fidelity" else "skipped")
    if not (benchmark.public_gate.passed and sessions_complete):
        return Gates()
    first = benchmark.first_token
    answered = records.answers is not None and records.answers.answer_count > 0
    return Gates(
        correctness="passed",
        fidelity="passed",
        first_token=outcome_of(first.pass_count == first.case_count if first else None),
        short_answers="passed" if answered else "skipped",
        semantic=_semantic(challenge, records),
    )


def _semantic(challenge: Challenge, records: Records) -> Outcome:
    """An answer with no verdict never counts against the contestant: it leaves the gate open."""
    judge, needed = records.judge, challenge.semantic.min_pass_count
    if judge is None or judge.verdict_count == 0:
        return "skipped"
    if records.setup.mode != "official":  # the count is meant for the whole hidden set
        needed = min(needed, judge.case_count)
    if judge.pass_count >= needed:
        return "passed"
    undecided = judge.case_count - judge.verdict_count
    return "failed" if judge.pass_count + undecided < needed else "skipped"


def question_shortfall(records: Records, gates: Gates) -> Code | None:
    first = records.benchmark.first_token if records.benchmark else None
    if (first.case_count if first else 0) != records.setup.question_count:
        return Code.INSUFFICIENT_EVIDENCE
    if gates.first_token == "failed":
        return Code.FIRST_TOKEN
    required = records.setup.asks_questions and records.judge and records.judge.required
    if required and gates.semantic != "passed":
        return Code.SEMANTIC if gates.semantic == "failed" else Code.NO_VERDICT
    return None


def with_question_metrics(metrics: SpeedMetrics, records: Records, gates: Gates) -> SpeedMetrics:
    if records.benchmark and (first := records.benchmark.first_token):
        metrics = replace(
            metrics,
            gpqa_ttft_passed=passed_of(gates.first_token),
            gpqa_ttft_pass_count=first.pass_count,
            gpqa_ttft_case_count=first.case_count,
            gpqa_ttft_seconds=first.mean_seconds,
            gpqa_ttft_p50_seconds=first.p50_seconds,
            gpqa_ttft_max_seconds=first.max_seconds,
        )
    if (judge := records.judge) and judge.verdict_count:
        metrics = replace(
            metrics,
            semantic_gpqa_passed=passed_of(gates.semantic),
            semantic_gpqa_pass_count=judge.pass_count,
            semantic_gpqa_case_count=judge.verdict_count,
            semantic_gpqa_model=judge.model,
        )
    return metrics
