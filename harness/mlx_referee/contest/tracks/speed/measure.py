"""The speed track's benchmark: the public gate, the paired sessions, then the questions."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from mlx_referee.contest.tracks.speed.cases import (
    chosen_questions,
    hidden_sessions,
    public_sessions,
)
from mlx_referee.contest.tracks.speed.gate import accuracy_of, run_public_gate
from mlx_referee.contest.tracks.speed.questions import run_question_gate
from mlx_referee.contest.tracks.speed.rules import choose_schedule, fidelity_rule
from mlx_referee.contest.tracks.track import Checkpointer, Entry, RunContext
from mlx_referee.errors import Code
from mlx_referee.formats.golden import Case, Golden
from mlx_referee.formats.identity import Shard, shard_of
from mlx_referee.formats.records import BenchmarkRecord, Failure, SessionRecord, traces_fit
from mlx_referee.measure import sessions
from mlx_referee.measure.fidelity import Verdict


def measure(context: RunContext, entry: Entry[Golden], checkpoint: Checkpointer) -> None:
    plan, public = context.challenge.plan(entry.mode), entry.public
    gate = run_public_gate(context, entry.candidate, public, entry.mode)

    # Once this says that the gate passed, nothing that a worker writes is shown on a hidden run.
    record = BenchmarkRecord(
        public_gate=gate.record,
        accuracy=accuracy_of(gate.verdict) if gate.verdict else None,
        failure=Failure(code=Code.UNFINISHED, job="benchmark"),
    )
    checkpoint(record)
    if gate.failure is not None:
        raise gate.failure

    requests = hidden_sessions(entry.pool, plan) if entry.pool else public_sessions(public, plan)
    timed, verdict = _time(context, entry, requests)
    # All or none: the number of finished sessions would say where a hidden failure was.
    checkpoint(record := replace(record, accuracy=accuracy_of(verdict)), *timed)

    if entry.questions is not None:
        questions = chosen_questions(entry.questions, plan, hidden=entry.pool is not None)
        first_token, answers, failure = run_question_gate(context, entry.candidate, questions, gate)
        checkpoint(record := replace(record, first_token=first_token), answers)
        if failure is not None:
            raise failure
    checkpoint(replace(record, failure=None))


def _time(
    context: RunContext, entry: Entry[Golden], requests: Sequence[Sequence[Case]]
) -> tuple[list[SessionRecord], Verdict]:
    challenge, shard, hidden = context.challenge, entry.shard, entry.pool is not None
    own = {index: requests[index] for index in own_sessions(len(requests), shard)}
    measured = sessions.measure(
        context,
        entry.rival or context.baseline,
        entry.candidate,
        sessions.Workload(own, entry.public.cases[0], challenge.workload.stint_seconds, hidden),
        choose_schedule(challenge, context.machine, entry.mode == "official"),
        fidelity_rule(context, entry.pool or entry.public),
        trusted=context.baseline if entry.rival else None,
    )
    records = session_records(context, entry, measured.sessions)
    if not traces_fit(challenge, entry.mode):
        records = [record.untraced() for record in records]
    return records, measured.verdict


def own_sessions(count: int, shard: Shard | None) -> list[int]:
    return [n for n in range(count) if shard is None or shard_of(n, shard.count) == shard.index]


def session_records(
    context: RunContext, entry: Entry[Any], timed: Sequence[sessions.Session]
) -> list[SessionRecord]:
    records = [
        SessionRecord(
            index=session.index,
            shard=entry.shard.index if entry.shard else 0,
            schedule=session.schedule,
            first=session.first,
            baseline=session.baseline,
            candidate=session.candidate,
            settling=session.settling,
            digests=entry.digests,
            machine=context.machine,
        )
        for session in timed
    ]
    return records if entry.pool is None else [record.for_the_public() for record in records]
