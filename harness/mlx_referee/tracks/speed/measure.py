"""The speed track's benchmark: the public gate, the paired sessions, then the questions."""

from collections.abc import Sequence

from msgspec.structs import replace

from mlx_referee.errors import Code, RunError
from mlx_referee.formats.golden import Case
from mlx_referee.formats.records import BenchmarkRecord, Failure, SessionRecord, for_the_public
from mlx_referee.formats.types import SIDES
from mlx_referee.tracks.speed.cases import chosen_questions, hidden_sessions, public_sessions
from mlx_referee.tracks.speed.diagnosis import diagnose
from mlx_referee.tracks.speed.fidelity import tolerance_for
from mlx_referee.tracks.speed.gate import run_public_gate
from mlx_referee.tracks.speed.questions import run_question_gate
from mlx_referee.tracks.speed.session import (
    choose_schedule,
    run_session,
    session_work,
    warm_up_turns,
)
from mlx_referee.tracks.track import Arena, Entry, Writer, blaming


def measure(arena: Arena, entry: Entry, write: Writer) -> None:
    plan, public = arena.challenge.plan(entry.mode), entry.public
    sessions = public_sessions(public, plan)
    tolerance = tolerance_for(arena.challenge, public.device, arena.machine.device)
    gate_cases = sessions[0] if entry.mode == "quick" else public.cases
    gate, failure = run_public_gate(arena, entry.candidate, gate_cases, tolerance)
    # Once this says that the gate passed, nothing that a worker writes is shown on a hidden run.
    record = BenchmarkRecord(
        public_gate=gate, failure=Failure(code=Code.UNFINISHED, job="benchmark")
    )
    write(record)
    if failure is not None:
        raise failure

    if entry.pool is not None:
        sessions = hidden_sessions(entry.pool, plan)
        tolerance = tolerance_for(arena.challenge, entry.pool.device, arena.machine.device)
    # All or none: the number of finished sessions would say where a hidden failure was.
    write(*_time_sessions(arena, entry, sessions, tolerance))

    if entry.questions is not None:
        questions = chosen_questions(entry.questions, plan, hidden=entry.pool is not None)
        first_token, answers, failure = run_question_gate(arena, entry.candidate, questions)
        write(record := replace(record, first_token=first_token), answers)
        if failure is not None:
            raise failure
    write(replace(record, failure=None))


def _time_sessions(
    arena: Arena, entry: Entry, sessions: Sequence[Sequence[Case]], tolerance: float
) -> list[SessionRecord]:
    challenge, hidden = arena.challenge, entry.pool is not None
    schedule = choose_schedule(challenge, arena.machine)
    warm_up = warm_up_turns(challenge, entry.public.cases[0])
    work = sum(session_work(challenge, warm_up, cases) for cases in sessions)
    arena.progress.stage(f"Timing {len(sessions)} paired sessions ({schedule})", work)

    records = []
    for index, cases in enumerate(sessions):
        order = [arena.baseline, entry.candidate][:: -1 if index % 2 else 1]
        results = run_session(arena, order, warm_up, cases, schedule)
        by_side = {result.runtime.contender.side: result for result in results}
        # The baseline is checked first: what it gets wrong too is not the candidate's fault.
        for result in map(by_side.__getitem__, SIDES):
            for request in result.requests:
                if mismatch := request.mismatch(tolerance):
                    with blaming(result.runtime.contender):
                        raise RunError(mismatch.code) if hidden else diagnose(arena, mismatch)
        record = SessionRecord(
            index=index,
            shard=0,
            schedule=schedule,
            first=order[0].side,
            digests=entry.digests,
            machine=arena.machine,
            baseline=by_side["baseline"].record(),
            candidate=by_side["candidate"].record(),
        )
        records.append(for_the_public(record) if hidden else record)
    return records
