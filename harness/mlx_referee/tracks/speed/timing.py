"""Times a run's paired sessions, and checks every token in them."""

from collections.abc import Sequence
from dataclasses import dataclass

from mlx_referee.errors import RunError
from mlx_referee.formats.golden import Case
from mlx_referee.formats.identity import Digests, Shard, shard_of
from mlx_referee.formats.sessions import SessionRecord, for_the_public
from mlx_referee.formats.types import SIDES
from mlx_referee.tracks.speed.diagnosis import diagnose
from mlx_referee.tracks.speed.schedule import choose_schedule
from mlx_referee.tracks.speed.session import run_session, session_work, warm_up_turns
from mlx_referee.tracks.track import Arena, Contender, blaming


@dataclass(frozen=True)
class Match:
    """Two sides, and what they are timed on. `sessions` has the whole run's requests."""

    control: Contender
    candidate: Contender
    digests: Digests
    warm_up: Case
    sessions: Sequence[Sequence[Case]]
    tolerance: float
    official: bool
    hidden: bool = False
    shard: Shard | None = None


def time_sessions(arena: Arena, match: Match) -> list[SessionRecord]:
    challenge, shard = arena.challenge, match.shard
    own = {
        index: cases
        for index, cases in enumerate(match.sessions)
        if shard is None or shard_of(index, shard.count) == shard.index
    }
    schedule = choose_schedule(challenge, arena.machine, match.official)
    warm_up = warm_up_turns(challenge, match.warm_up)
    work = sum(session_work(challenge, warm_up, cases) for cases in own.values())
    arena.progress.stage(f"Timing {len(own)} paired sessions ({schedule})", work)

    records = []
    # The side that starts alternates on each machine, and from one machine to the next.
    for turn, (index, cases) in enumerate(own.items(), start=min(own)):
        order = [match.control, match.candidate][:: -1 if turn % 2 else 1]
        results = run_session(arena, order, warm_up, cases, schedule)
        by_side = {result.runtime.contender.side: result for result in results}
        # The baseline is checked first: what it gets wrong too is not the candidate's fault.
        for result in map(by_side.__getitem__, SIDES):
            for request in result.requests:
                if mismatch := request.mismatch(match.tolerance):
                    with blaming(result.runtime.contender):
                        raise RunError(mismatch.code) if match.hidden else diagnose(arena, mismatch)
        record = SessionRecord(
            index=index,
            shard=shard.index if shard else 0,
            schedule=schedule,
            first=order[0].side,
            digests=match.digests,
            machine=arena.machine,
            baseline=by_side["baseline"].record(),
            candidate=by_side["candidate"].record(),
        )
        records.append(for_the_public(record) if match.hidden else record)
    return records
