"""The speed track's benchmark: the public gate, then the paired sessions."""

from collections.abc import Callable, Sequence

from mlx_referee.errors import Code
from mlx_referee.formats.challenge import Plan
from mlx_referee.formats.golden import Case, Golden
from mlx_referee.formats.records import BenchmarkRecord, Failure, SessionRecord
from mlx_referee.formats.types import SIDES, Document
from mlx_referee.tracks.speed.diagnosis import diagnose
from mlx_referee.tracks.speed.fidelity import tolerance_for
from mlx_referee.tracks.speed.gate import run_public_gate, shortened
from mlx_referee.tracks.speed.session import (
    choose_schedule,
    run_session,
    session_work,
    warm_up_turns,
)
from mlx_referee.tracks.track import Arena, Entry, blaming


def measure(arena: Arena, entry: Entry, write: Callable[[Document], None]) -> None:
    plan = arena.challenge.plan(entry.mode)
    tolerance = tolerance_for(arena.challenge, entry.public, arena.machine.device)
    sessions = [public_requests(entry.public, plan, index) for index in range(plan.sessions)]
    gate_cases = sessions[0] if entry.mode == "quick" else entry.public.cases
    gate, failure = run_public_gate(arena, entry.candidate, gate_cases, tolerance)
    write(BenchmarkRecord(public_gate=gate, failure=Failure(code=Code.UNFINISHED, job="benchmark")))
    if failure is not None:
        raise failure
    for record in _time_sessions(arena, entry, sessions, tolerance):
        write(record)
    write(BenchmarkRecord(public_gate=gate))


def public_requests(golden: Golden, plan: Plan, index: int) -> list[Case]:
    """A full request, then other prompts to prefill, as far as the golden has them."""
    full = [case for case in golden.cases if len(case.steps) >= plan.decode_tokens]
    chosen = full[index % len(full)]
    others = [case for case in golden.cases if case is not chosen]
    extra = min(plan.prefills - 1, len(others))
    prefills = [shortened(others[(index * extra + n) % len(others)], 1) for n in range(extra)]
    return [shortened(chosen, plan.decode_tokens), *prefills]


def _time_sessions(
    arena: Arena, entry: Entry, sessions: Sequence[Sequence[Case]], tolerance: float
) -> list[SessionRecord]:
    challenge = arena.challenge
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
                        raise diagnose(arena, mismatch)
        records.append(
            SessionRecord(
                index=index,
                shard=0,
                schedule=schedule,
                first=order[0].side,
                digests=entry.digests,
                machine=arena.machine,
                baseline=by_side["baseline"].record(),
                candidate=by_side["candidate"].record(),
            )
        )
    return records
