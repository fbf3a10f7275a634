"""The one place that decides which of a hidden run's records may leave the runner. Pure.

A submission that has seen hidden data can spell it in any figure that it has a say in. So a run
with a score, or a finished shard, gives only its totals. Any other gives no figure at all.
"""

import dataclasses
from typing import Any

from msgspec.structs import replace

from mlx_referee.contest.decide import decide
from mlx_referee.contest.tracks import track_of
from mlx_referee.errors import Code
from mlx_referee.formats.records import BenchmarkRecord, Failure, Job, JudgeRecord, Records
from mlx_referee.formats.scales import on_their_scales
from mlx_referee.formats.totals import Totals


def disclosed(records: Records) -> Records:
    """Return what may be published of these records. What has been disclosed stays as it is."""
    if not records.publishes_only_totals:
        return records
    failure = _failure_of(records)
    if failure is None:
        records = _in_totals(records)
        failure = _failure_of(records)  # asked again, since the totals are what decides
    if failure is None:
        return records
    return _without_figures(records, failure)


def _failure_of(records: Records) -> Failure | None:
    """Return why the measurement has no score. A review comes later, and has no say in this."""
    unreviewed = dataclasses.replace(records, review=None)
    failure = decide(records.setup.challenge, unreviewed).failure
    if failure is None or failure.code is Code.AWAITING_MERGE:
        return None
    return failure


def _in_totals(records: Records) -> Records:
    assert records.benchmark is not None
    totals = records.totals or (_own_totals(records),)
    return dataclasses.replace(
        records,
        benchmark=on_their_scales(replace(records.benchmark, replay=None)),
        sessions=(),
        totals=tuple(on_their_scales(each) for each in totals),
    )


def _own_totals(records: Records) -> Totals:
    setup = records.setup
    assert setup.digests is not None
    assert setup.machine is not None
    return Totals(
        shard=setup.shard.index if setup.shard else 0,
        digests=setup.digests,
        machine=setup.machine,
        figures=track_of(setup.challenge).sum_up(records),
    )


def _without_figures(records: Records, failure: Failure) -> Records:
    """Keep the public gate and the failure's code, with the floors missed or the noise's source."""
    assert records.benchmark is not None
    benchmark = BenchmarkRecord(
        failure=records.benchmark.failure,
        public_gate=records.benchmark.public_gate,
        served=records.benchmark.served,
    )
    judge = None
    if records.judge is not None:
        judge = JudgeRecord(failure=records.judge.failure, required=records.judge.required)
    bare = dataclasses.replace(records, benchmark=benchmark, judge=judge, sessions=(), totals=())
    if failure.code is Code.UNFINISHED:
        return bare

    # The failure may have followed from the figures, so its job's record now has to state it.
    job = _first_failed_job(bare) or failure.job
    ended = bare.jobs[job]
    assert ended is not None
    ended = replace(ended, failure=replace(failure, detail=None))
    if isinstance(ended, BenchmarkRecord):
        ended = _with_its_cause(ended, records, failure.code)
    changes: dict[str, Any] = {job: ended}
    jobs = list(bare.jobs)
    for later_job in jobs[jobs.index(job) + 1 :]:
        changes[later_job] = None
    return dataclasses.replace(bare, **changes)


def _first_failed_job(records: Records) -> Job | None:
    for job, record in records.jobs.items():
        if record is not None and record.failure is not None:
            return job
    return None


def _with_its_cause(bare: BenchmarkRecord, records: Records, code: Code) -> BenchmarkRecord:
    assert records.benchmark is not None
    challenge = records.setup.challenge
    assessment = track_of(challenge).scoring[records.setup.scoring_version](challenge, records)
    if code is Code.BELOW_FLOOR:
        missed = assessment.missed_floors or records.benchmark.missed_floors
        return replace(bare, missed_floors=missed)
    if code is Code.TOO_NOISY:
        source = assessment.noise.source if assessment.noise else records.benchmark.noise_source
        return replace(bare, noise_source=source)
    return bare
