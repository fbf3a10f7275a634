"""The speed track's benchmark: the public gate, the paired sessions, then the questions."""

import dataclasses
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from mlx_referee.contest.tracks.context import Entry, RunContext
from mlx_referee.contest.tracks.runtimes.benchmark import finish_with_questions, store_gate
from mlx_referee.contest.tracks.runtimes.records import accuracy_of, own_sessions, session_records
from mlx_referee.contest.tracks.runtimes.rules import choose_schedule
from mlx_referee.contest.tracks.speed.cases import hidden_sessions, public_sessions
from mlx_referee.contest.tracks.speed.gate import run_public_gate
from mlx_referee.contest.tracks.speed.questions import run_question_gate
from mlx_referee.contest.tracks.speed.rules import fidelity_rule
from mlx_referee.contest.tracks.track import Checkpointer
from mlx_referee.formats.golden import Case, Golden
from mlx_referee.formats.records import BenchmarkRecord, SessionRecord, traces_fit
from mlx_referee.measure import sessions
from mlx_referee.measure.fidelity import Verdict


def measure(context: RunContext, entry: Entry[Golden], checkpoint: Checkpointer) -> None:
    plan, public = entry.plan, entry.public
    # If the gate's cases are also the timed ones, its worker could hide answers among its kernels.
    gating = context if entry.pool else dataclasses.replace(context, kernels=None)
    gate = run_public_gate(gating, entry.candidate, public, entry.mode)
    accuracy = accuracy_of(gate.verdict) if gate.verdict else None
    record = BenchmarkRecord(public_gate=gate.record, accuracy=accuracy)
    record = store_gate(checkpoint, record, gate.failure)

    requests = hidden_sessions(entry.pool, plan) if entry.pool else public_sessions(public, plan)
    timed, verdict = _time(context, entry, requests)
    record = replace(record, accuracy=accuracy_of(verdict))
    # All or none: the number of finished sessions would say where a hidden failure was.
    checkpoint(record, *timed)

    ask = partial(run_question_gate, context, entry.candidate, gate=gate)
    finish_with_questions(context, entry, checkpoint, record, ask)


def _time(
    context: RunContext, entry: Entry[Golden], requests: Sequence[Sequence[Case]]
) -> tuple[list[SessionRecord], Verdict]:
    challenge, shard, hidden = context.challenge, entry.shard, entry.pool is not None
    own = {index: requests[index] for index in own_sessions(len(requests), shard)}
    measured = sessions.measure(
        context,
        entry.rival or context.baseline,
        entry.candidate,
        sessions.Workload(own, entry.public.cases[0], context.stint_seconds, hidden),
        choose_schedule(challenge, context.machine, entry.mode == "official"),
        fidelity_rule(context, entry.pool or entry.public),
        trusted=context.baseline if entry.rival else None,
    )
    records = session_records(context, entry, measured.sessions)
    if not traces_fit(challenge, entry.plan):
        records = [record.untraced() for record in records]
    return records, measured.verdict
