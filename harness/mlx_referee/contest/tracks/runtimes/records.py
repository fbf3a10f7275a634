"""Turns what the measuring core found into a run's records."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from mlx_referee.contest.tracks.context import Entry, RunContext
from mlx_referee.formats.identity import Shard, shard_of
from mlx_referee.formats.records import (
    Accuracy,
    BenchmarkRecord,
    Sampling,
    SessionRecord,
    traces_fit,
)
from mlx_referee.formats.timings import Session
from mlx_referee.formats.types import MAX_AMOUNT
from mlx_referee.measure.fidelity import Judgement, SamplingCheck
from mlx_referee.stats import significant


def own_sessions(count: int, shard: Shard | None) -> list[int]:
    return [n for n in range(count) if shard is None or shard_of(n, shard.count) == shard.index]


def session_records(
    context: RunContext, entry: Entry[Any], sessions: Mapping[int, Session]
) -> list[SessionRecord]:
    records = [
        SessionRecord(
            index=index,
            shard=entry.shard.index if entry.shard else 0,
            digests=entry.digests,
            machine=context.machine,
            schedule=session.schedule,
            first=session.first,
            baseline=session.baseline,
            candidate=session.candidate,
            settling=session.settling,
        )
        for index, session in sessions.items()
    ]
    if traces_fit(context.challenge, entry.plan):
        return records
    return [record.untraced() for record in records]


def with_judgement(record: BenchmarkRecord, judgement: Judgement) -> BenchmarkRecord:
    verdict = judgement.verdict
    accuracy = Accuracy(
        error=storable_error(verdict.error, 3),
        baseline_error=storable_error(verdict.baseline_error, 3),
        allowed_error=storable_error(verdict.allowed_error, 3),
    )
    sampling = _sampling(judgement.sampling) if judgement.sampling else None
    return replace(record, accuracy=accuracy, sampling=sampling)


def storable_error(error: float, figures: int) -> float:
    """Round an error. JSON has no infinity, so it is capped too."""
    return significant(min(error, MAX_AMOUNT), figures)


def _sampling(found: SamplingCheck) -> Sampling:
    return Sampling(
        tokens=found.tokens,
        other_tokens=found.candidate.tokens,
        baseline_other_tokens=found.baseline.tokens,
        allowed_other_tokens=found.allowed.tokens,
        mean_gap=significant(found.candidate.gaps / found.tokens, 2),
        baseline_mean_gap=significant(found.baseline.gaps / found.tokens, 2),
        allowed_mean_gap=significant(found.allowed.gaps / found.tokens, 2),
    )
