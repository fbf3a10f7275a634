"""Turns what the measuring core found into a run's records."""

from collections.abc import Sequence
from typing import Any

from mlx_referee.contest.tracks.track import Entry, RunContext
from mlx_referee.formats.identity import Shard, shard_of
from mlx_referee.formats.records import Accuracy, SessionRecord
from mlx_referee.measure import sessions
from mlx_referee.measure.fidelity import Verdict
from mlx_referee.stats import significant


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
    return (
        records
        if entry.pool is None
        else [record.for_the_public(context.challenge.scenario) for record in records]
    )


def accuracy_of(verdict: Verdict) -> Accuracy:
    error, own, allowed = (
        significant(min(figure, 1e18), 3)
        for figure in (verdict.error, verdict.baseline_error, verdict.allowed_error)
    )
    return Accuracy(error=error, baseline_error=own, allowed_error=allowed)
