"""Turns what the measuring core found into a run's records."""

from collections.abc import Sequence
from typing import Any

from mlx_referee.contest.tracks.context import Entry, RunContext
from mlx_referee.formats.identity import Shard, shard_of
from mlx_referee.formats.records import Accuracy, PublicGate, SessionRecord
from mlx_referee.formats.types import MAX_AMOUNT
from mlx_referee.measure import sessions
from mlx_referee.measure.fidelity import Verdict
from mlx_referee.stats import significant


def own_sessions(count: int, shard: Shard | None) -> list[int]:
    return [n for n in range(count) if shard is None or shard_of(n, shard.count) == shard.index]


def session_records(
    context: RunContext, entry: Entry[Any], timed: Sequence[sessions.Session]
) -> list[SessionRecord]:
    return [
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


def stopped_gate(logit_limit: float = 0) -> PublicGate:
    """Return the record of a gate whose requests the candidate did not get through."""
    return PublicGate(
        passed=False, case_count=0, checked_steps=0, max_logit_error=0, tolerance=logit_limit
    )


def judged_gate(verdict: Verdict, passed: bool, cases: int, steps: int) -> PublicGate:
    """Return the record of a gate in which the candidate had so many cases and steps right."""
    return PublicGate(
        passed=passed,
        case_count=cases,
        checked_steps=steps,
        max_logit_error=_storable(verdict.largest_error, 2),
        tolerance=verdict.logit_limit,
    )


def accuracy_of(verdict: Verdict) -> Accuracy:
    return Accuracy(
        error=_storable(verdict.error, 3),
        baseline_error=_storable(verdict.baseline_error, 3),
        allowed_error=_storable(verdict.allowed_error, 3),
    )


def _storable(error: float, figures: int) -> float:
    """Round an error. JSON has no infinity, so it is capped too."""
    return significant(min(error, MAX_AMOUNT), figures)
