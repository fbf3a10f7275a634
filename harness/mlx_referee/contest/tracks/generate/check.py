"""`referee check` on the generate track: the public gate, and then the questions."""

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.generate.gate import run_public_gate
from mlx_referee.contest.tracks.generate.questions import run_question_gate
from mlx_referee.contest.tracks.generate.summary import sampling_rows
from mlx_referee.contest.tracks.runtimes.scoring import fidelity_metrics
from mlx_referee.contest.tracks.runtimes.summary import fidelity_rows
from mlx_referee.contest.tracks.track import Checked
from mlx_referee.errors import Code, RunError
from mlx_referee.formats.corpus import Corpus
from mlx_referee.formats.questions import QuestionSet
from mlx_referee.formats.records import Outcome
from mlx_referee.formats.score import Row
from mlx_referee.formats.types import Mode
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.prompts import read_material


def check(
    context: RunContext,
    candidate: Engine,
    public: Corpus,
    questions: QuestionSet | None,
    mode: Mode,
) -> Checked:
    gate = run_public_gate(context, candidate, read_material(context, public)[0], mode)
    record, failure = gate.record, gate.failure
    assert record.public_gate is not None
    first: Outcome = "skipped"
    if questions and failure is None:
        failure = run_question_gate(context, candidate, questions, gate, hidden=False).failure
        first = "failed" if failure else "passed"
    correctness, fidelity = _outcomes(gate.failure)
    found = fidelity_metrics(
        context.challenge, context.machine, record.public_gate, record.accuracy
    )
    rows = [
        *sampling_rows(record.sampling, correctness),
        *fidelity_rows(found, fidelity),
        Row("First token", f"{len(questions.cases) if questions else 0} questions", first),
    ]
    return Checked(rows, failure)


def _outcomes(failure: RunError | None) -> tuple[Outcome, Outcome]:
    """Return the outcomes of the correctness gate and the fidelity gate."""
    if failure is None:
        return "passed", "passed"
    if failure.code is Code.LOGIT_DRIFT:
        return "skipped", "failed"
    return "failed", "skipped"
