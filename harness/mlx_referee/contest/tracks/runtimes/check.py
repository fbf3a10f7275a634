"""`referee check` on a timed track: the public gate, with the questions as further tasks."""

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.runtimes.gate import run_public_gate
from mlx_referee.contest.tracks.runtimes.question_gate import QuestionGate
from mlx_referee.contest.tracks.runtimes.scoring import fidelity_metrics
from mlx_referee.contest.tracks.runtimes.summary import fidelity_rows
from mlx_referee.contest.tracks.runtimes.work import TrackWork
from mlx_referee.contest.tracks.track import Checked
from mlx_referee.errors import Code, RunError
from mlx_referee.formats.questions import QuestionSet
from mlx_referee.formats.score import Row
from mlx_referee.formats.types import Mode, Outcome
from mlx_referee.measure.engine import Engine


def run_check(
    context: RunContext,
    work: TrackWork,
    candidate: Engine,
    questions: QuestionSet | None,
    mode: Mode,
) -> Checked:
    cases = questions.cases if questions else ()
    gate = run_public_gate(context, work, candidate, mode, questions=cases)
    failure = gate.failure
    first_token: Outcome = "skipped"
    if questions and failure is None:
        question_gate = QuestionGate(context, work.public_driver, questions, gate)
        failure = question_gate.judge_those_in_the_gate()
        first_token = "failed" if failure else "passed"

    record = gate.record
    assert record.public_gate is not None
    fidelity = fidelity_metrics(
        context.challenge, context.machine, record.public_gate, record.accuracy
    )
    correctness = _outcome(gate.failure, Code.WRONG_TOKEN, Code.INVALID_TOKEN, Code.INVALID_LOGITS)
    accuracy = _outcome(gate.failure, Code.LOGIT_DRIFT)
    if fidelity is not None and fidelity.error > fidelity.allowed_error:
        accuracy = "failed"  # even if a wrong token was found first
    rows = [
        *work.correctness_rows(record, correctness),
        *fidelity_rows(fidelity, accuracy),
        Row("First token", f"{len(cases)} questions", first_token),
    ]
    return Checked(rows, failure)


def _outcome(failure: RunError | None, *own_codes: Code) -> Outcome:
    """A check that another failure cut short is skipped."""
    if failure is None:
        return "passed"
    return "failed" if failure.code in own_codes else "skipped"
