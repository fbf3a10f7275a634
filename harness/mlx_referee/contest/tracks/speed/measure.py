"""The speed track's benchmark: the public gate, the paired sessions, then the questions."""

from collections.abc import Sequence

from msgspec.structs import replace

from mlx_referee.contest.tracks.speed.cases import (
    chosen_questions,
    hidden_sessions,
    public_sessions,
)
from mlx_referee.contest.tracks.speed.gate import run_public_gate
from mlx_referee.contest.tracks.speed.questions import run_question_gate
from mlx_referee.contest.tracks.speed.rules import choose_schedule, fidelity_rule
from mlx_referee.contest.tracks.track import Checkpointer, Entry, RunContext
from mlx_referee.errors import Code
from mlx_referee.formats.golden import Case, Golden
from mlx_referee.formats.identity import shard_of
from mlx_referee.formats.records import BenchmarkRecord, Failure, SessionRecord, traces_fit
from mlx_referee.measure import sessions


def measure(context: RunContext, entry: Entry[Golden], checkpoint: Checkpointer) -> None:
    plan, public = context.challenge.plan(entry.mode), entry.public
    requests = public_sessions(public, plan)
    gate_cases = requests[0] if entry.mode == "quick" else public.cases
    rule = fidelity_rule(context, public.device)
    gate, failure = run_public_gate(context, entry.candidate, gate_cases, rule)

    # Once this says that the gate passed, nothing that a worker writes is shown on a hidden run.
    unfinished = Failure(code=Code.UNFINISHED, job="benchmark")
    checkpoint(record := BenchmarkRecord(public_gate=gate, failure=unfinished))
    if failure is not None:
        raise failure

    # All or none: the number of finished sessions would say where a hidden failure was.
    checkpoint(
        *_time(context, entry, hidden_sessions(entry.pool, plan) if entry.pool else requests)
    )

    if entry.questions is not None:
        questions = chosen_questions(entry.questions, plan, hidden=entry.pool is not None)
        first_token, answers, failure = run_question_gate(context, entry.candidate, questions)
        checkpoint(record := replace(record, first_token=first_token), answers)
        if failure is not None:
            raise failure
    checkpoint(replace(record, failure=None))


def _time(
    context: RunContext, entry: Entry[Golden], requests: Sequence[Sequence[Case]]
) -> list[SessionRecord]:
    challenge, shard, hidden = context.challenge, entry.shard, entry.pool is not None
    own = {
        index: cases
        for index, cases in enumerate(requests)
        if shard is None or shard_of(index, shard.count) == shard.index
    }
    measured = sessions.measure(
        context,
        entry.rival or context.baseline,
        entry.candidate,
        sessions.Workload(own, entry.public.cases[0], challenge.workload.stint_seconds, hidden),
        choose_schedule(challenge, context.machine, entry.mode == "official"),
        fidelity_rule(context, (entry.pool or entry.public).device),
    )
    records = [
        SessionRecord(
            index=session.index,
            shard=shard.index if shard else 0,
            schedule=session.schedule,
            first=session.first,
            baseline=session.baseline,
            candidate=session.candidate,
            digests=entry.digests,
            machine=context.machine,
        )
        for session in measured
    ]
    if hidden:
        return [record.for_the_public() for record in records]
    return records if traces_fit(challenge, entry.mode) else [r.untraced() for r in records]
