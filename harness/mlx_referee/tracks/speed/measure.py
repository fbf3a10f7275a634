"""The speed track's benchmark: the public gate, the paired sessions, then the questions."""

from msgspec.structs import replace

from mlx_referee.errors import Code
from mlx_referee.formats.golden import Golden
from mlx_referee.formats.records import BenchmarkRecord, Failure
from mlx_referee.tracks.speed.cases import chosen_questions, hidden_sessions, public_sessions
from mlx_referee.tracks.speed.fidelity import tolerance_for
from mlx_referee.tracks.speed.gate import run_public_gate
from mlx_referee.tracks.speed.questions import run_question_gate
from mlx_referee.tracks.speed.timing import Match, time_sessions
from mlx_referee.tracks.track import Arena, Entry, Writer


def measure(arena: Arena, entry: Entry[Golden], write: Writer) -> None:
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
    match = Match(
        control=entry.rival or arena.baseline,
        candidate=entry.candidate,
        digests=entry.digests,
        warm_up=public.cases[0],
        sessions=sessions,
        tolerance=tolerance,
        official=entry.mode == "official",
        hidden=entry.pool is not None,
        shard=entry.shard,
    )
    # All or none: the number of finished sessions would say where a hidden failure was.
    write(*time_sessions(arena, match))

    if entry.questions is not None:
        questions = chosen_questions(entry.questions, plan, hidden=entry.pool is not None)
        first_token, answers, failure = run_question_gate(arena, entry.candidate, questions)
        write(record := replace(record, first_token=first_token), answers)
        if failure is not None:
            raise failure
    write(replace(record, failure=None))
