"""`referee check`: the public gates with no timing, for a contestant's edit loop."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from mlx_referee.contest.data import read_public_data
from mlx_referee.contest.jobs import setup
from mlx_referee.contest.jobs.context import reopen_context
from mlx_referee.contest.jobs.folder import open_run_folder
from mlx_referee.contest.jobs.options import RunOptions
from mlx_referee.contest.jobs.transform import transform_side
from mlx_referee.contest.tracks.speed.cases import chosen_questions
from mlx_referee.contest.tracks.speed.gate import accuracy_of, run_public_gate
from mlx_referee.contest.tracks.speed.questions import first_token_failure
from mlx_referee.contest.tracks.speed.scoring import fidelity_metrics
from mlx_referee.contest.tracks.speed.summary import fidelity_rows
from mlx_referee.contest.tracks.track import RunContext
from mlx_referee.errors import Code, RunError
from mlx_referee.formats.golden import Golden
from mlx_referee.formats.records import Outcome
from mlx_referee.formats.score import Row
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.runtime import Script
from mlx_referee.progress import Progress
from mlx_referee.storage.cache import machine_lock


@dataclass(frozen=True)
class Checked:
    rows: list[Row]
    failure: RunError | None


@contextmanager
def prepared_submission(
    options: RunOptions, progress: Progress
) -> Iterator[tuple[RunContext, Engine]]:
    """Set up a run as far as the submission's weights, in a folder that is removed afterwards."""
    with open_run_folder(None) as folder:
        folder.reset()
        setup.run(options, folder, progress)
        context, candidate = reopen_context(folder, progress)[0], folder.engine("candidate")
        with machine_lock(progress):  # it would disturb another run's timing
            transform_side(replace(context, shows_output=True), candidate)
            yield context, candidate


def check(options: RunOptions, progress: Progress) -> Checked:
    """With `options.quick`, a CPU checks only what a quick run's gate does."""
    with prepared_submission(options, progress) as (context, candidate):
        transform_side(context, context.baseline)
        public = read_public_data(context.challenge, options.challenge)
        assert isinstance(public.golden, Golden)
        plan = context.challenge.plan(options.mode)
        questions = chosen_questions(public.questions, plan, False) if public.questions else None
        asked = [
            Script(f"question {case.id}", case.prompt_tokens, (case.baseline_first_step.expected,))
            for case in (questions.cases if questions else ())
        ]
        gate = run_public_gate(context, candidate, public.golden, options.mode, asked)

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
