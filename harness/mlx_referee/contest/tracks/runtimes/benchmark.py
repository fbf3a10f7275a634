"""A timed track's benchmark: the public gate, the paired sessions, and then the questions."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from mlx_referee.contest.tracks.context import Entry, RunContext
from mlx_referee.contest.tracks.runtimes.gate import run_public_gate
from mlx_referee.contest.tracks.runtimes.question_gate import QuestionGate
from mlx_referee.contest.tracks.runtimes.questions import chosen_questions
from mlx_referee.contest.tracks.runtimes.records import (
    own_sessions,
    session_records,
    with_judgement,
)
from mlx_referee.contest.tracks.runtimes.rules import budget_rule, session_settings
from mlx_referee.contest.tracks.runtimes.work import TrackWork
from mlx_referee.contest.tracks.track import Checkpointer
from mlx_referee.errors import Code
from mlx_referee.formats.challenge import Plan
from mlx_referee.formats.records import Failure
from mlx_referee.formats.timings import Session
from mlx_referee.measure.engine import Contenders, Engine
from mlx_referee.measure.sessions import measure


def run_benchmark(
    context: RunContext, work: TrackWork, entry: Entry[Any], checkpoint: Checkpointer
) -> None:
    """Store each step's records as it ends. Fails by RunError."""
    gate_context = context
    if work.times_the_gates_cases:  # its worker could hide their answers among its kernels
        gate_context = dataclasses.replace(context, kernels=context.kernels.between_runs_only())
    gate = run_public_gate(gate_context, work, entry.candidate, entry.mode)
    # Once this says that the gate passed, nothing that a worker writes is shown on a hidden run.
    record = replace(gate.record, failure=Failure(code=Code.UNFINISHED, job="benchmark"))
    checkpoint(record)
    if gate.failure is not None:
        raise gate.failure

    indexes = own_sessions(entry.plan.sessions, entry.shard)
    measurement = measure(
        context,
        work.session_driver,
        Contenders(context.baseline, entry.candidate, entry.rival),
        work.session_plans(entry.mode, entry.plan, indexes),
        settings=session_settings(context, official=entry.mode == "official"),
        rule=budget_rule(context),
        hidden=entry.hidden,
    )
    record = with_judgement(record, measurement.judgement)
    # All or none: the number of finished sessions would say where a hidden failure was.
    checkpoint(record, *session_records(context, entry, measurement.sessions))

    if entry.questions is not None:
        questions = chosen_questions(entry.questions, entry.plan, entry.hidden)
        question_gate = QuestionGate(context, work.public_driver, questions, gate)
        answered = question_gate.run(entry.candidate, entry.hidden)
        record = replace(record, first_token=answered.record)
        checkpoint(record, answered.answers)
        if answered.failure is not None:
            raise answered.failure
    checkpoint(replace(record, failure=None))


def time_outside_a_run(
    context: RunContext, work: TrackWork, candidate: Engine, plan: Plan
) -> Sequence[Session]:
    """Time and check sessions as an official run does, but on the public data and with no gate."""
    measurement = measure(
        context,
        work.session_driver,
        Contenders(context.baseline, candidate),
        work.session_plans("official", plan, range(plan.sessions)),
        settings=session_settings(context, official=True),
        rule=budget_rule(context),
        hidden=False,
    )
    return list(measurement.sessions.values())
