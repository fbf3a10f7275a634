"""Timed sessions on the public golden outside a run, for the tools that study the timing itself."""

from mlx_referee.formats.challenge import Plan
from mlx_referee.formats.golden import Golden
from mlx_referee.formats.identity import Digests
from mlx_referee.formats.sessions import SessionRecord
from mlx_referee.tracks.speed.cases import public_sessions
from mlx_referee.tracks.speed.fidelity import tolerance_for
from mlx_referee.tracks.speed.timing import Match, time_sessions
from mlx_referee.tracks.track import Arena, Contender

_UNPUBLISHED = Digests(**dict.fromkeys(Digests.__struct_fields__, "0" * 64))


def rehearse(arena: Arena, candidate: Contender, golden: Golden, plan: Plan) -> list[SessionRecord]:
    match = Match(
        control=arena.baseline,
        candidate=candidate,
        digests=_UNPUBLISHED,
        warm_up=golden.cases[0],
        sessions=public_sessions(golden, plan),
        tolerance=tolerance_for(arena.challenge, golden.device, arena.machine.device),
        official=True,
    )
    return time_sessions(arena, match)
