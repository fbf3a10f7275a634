"""`referee check` on the speed track: the public gate, with the questions as further requests."""

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.runtimes.records import accuracy_of
from mlx_referee.contest.tracks.runtimes.scoring import fidelity_metrics
from mlx_referee.contest.tracks.runtimes.summary import fidelity_rows
from mlx_referee.contest.tracks.speed.gate import run_public_gate
from mlx_referee.contest.tracks.speed.questions import first_token_failure
from mlx_referee.contest.tracks.track import Checked
from mlx_referee.errors import Code
from mlx_referee.formats.golden import Golden
from mlx_referee.formats.questions import QuestionSet
from mlx_referee.formats.records import Outcome
from mlx_referee.formats.score import Row
from mlx_referee.formats.types import Mode
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.runtime import Script


def check(
    context: RunContext,
    candidate: Engine,
    public: Golden,
    questions: QuestionSet | None,
    mode: Mode,
) -> Checked:
    asked = [
        Script(f"question {case.id}", case.prompt_tokens, (case.baseline_first_step.expected,))
        for case in (questions.cases if questions else ())
    ]
    gate = run_public_gate(context, candidate, public, mode, asked)

    failure, record = gate.failure, gate.record
    first: Outcome = "skipped"
    replies = [each for each in gate.compared if each.request in asked]
    if questions and failure is None and len(replies) == len(asked):
        failure = first_token_failure(context, questions, replies, gate)
        first = "failed" if failure else "passed"

    def outcome(*codes: Code) -> Outcome:
        if gate.failure is None:
            return "passed"
        return "failed" if gate.failure.code in codes else "skipped"

    accuracy = accuracy_of(gate.verdict) if gate.verdict else None
    fidelity = fidelity_metrics(context.challenge, context.machine, record, accuracy)
    steps = f"{record.checked_steps:,} golden steps right"
    rows = [
        Row("Correctness", steps, outcome(Code.WRONG_TOKEN, Code.INVALID_LOGITS)),
        *fidelity_rows(fidelity, outcome(Code.LOGIT_DRIFT)),
        Row("First token", f"{len(asked)} questions", first),
    ]
    return Checked(rows, failure)
