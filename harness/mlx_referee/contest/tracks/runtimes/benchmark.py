"""How a timed track's benchmark begins and ends: with the public gate, and with the questions."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from mlx_referee.contest.tracks.context import Entry, RunContext
from mlx_referee.contest.tracks.runtimes.first_token import Answered
from mlx_referee.contest.tracks.runtimes.questions import chosen_questions
from mlx_referee.contest.tracks.track import Checkpointer
from mlx_referee.errors import Code, RunError
from mlx_referee.formats.questions import QuestionSet
from mlx_referee.formats.records import BenchmarkRecord, Failure


def store_gate(
    checkpoint: Checkpointer, record: BenchmarkRecord, failure: RunError | None
) -> BenchmarkRecord:
    """Store the public gate's record as that of an unfinished job, and raise its failure.

    Once this says that the gate passed, nothing that a worker writes is shown on a hidden run.
    """
    record = replace(record, failure=Failure(code=Code.UNFINISHED, job="benchmark"))
    checkpoint(record)
    if failure is not None:
        raise failure
    return record


def finish_with_questions(
    context: RunContext,
    entry: Entry[Any],
    checkpoint: Checkpointer,
    record: BenchmarkRecord,
    ask: Callable[[QuestionSet], Answered],
) -> None:
    """Ask the run's questions, if it has any, and store the record as finished."""
    if entry.questions is not None:
        plan, hidden = entry.plan, entry.pool is not None
        answered = ask(chosen_questions(entry.questions, plan, hidden))
        record = replace(record, first_token=answered.record)
        checkpoint(record, answered.answers)
        if answered.failure is not None:
            raise answered.failure
    checkpoint(replace(record, failure=None))
