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
from mlx_referee.formats.records import BenchmarkRecord, Failure, JudgeRecord, Records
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
    return records if failure is None else _without_figures(records, failure)


def _failure_of(records: Records) -> Failure | None:
    """Return why the measurement has no score. A review comes later, and has no say in this."""
    failure = decide(records.setup.challenge, dataclasses.replace(records, review=None)).failure
    return None if failure is None or failure.code is Code.AWAITING_MERGE else failure


def _in_totals(records: Records) -> Records:
    setup = records.setup
    assert records.benchmark is not None
    totals = records.totals
    if not totals:
        assert setup.digests is not None
        assert setup.machine is not None
        own = Totals(
            shard=setup.shard.index if setup.shard else 0,
            digests=setup.digests,
            machine=setup.machine,
            figures=track_of(setup.challenge).sum_up(records),
        )
        totals = (own,)
    return dataclasses.replace(
        records,
        benchmark=on_their_scales(replace(records.benchmark, replay=None)),
        sessions=(),
        totals=tuple(map(on_their_scales, totals)),
    )


def _without_figures(records: Records, failure: Failure) -> Records:
    """Keep the public gate and the failure's code, with the floors missed or the noise's source."""
    assert records.benchmark is not None
    bare = dataclasses.replace(
        records,
        benchmark=BenchmarkRecord(
            failure=records.benchmark.failure,
            public_gate=records.benchmark.public_gate,
            served=records.benchmark.served,
        ),
        judge=records.judge
        and JudgeRecord(failure=records.judge.failure, required=records.judge.required),
        sessions=(),
        totals=(),
    )
    if failure.code is Code.UNFINISHED:
        return bare
    # The failure may have followed from the figures, so its job's record now has to state it.
    jobs = list(bare.jobs)
    job = next((name for name, each in bare.jobs.items() if each and each.failure), failure.job)
    ended = bare.jobs[job]
    assert ended is not None
    ended = replace(ended, failure=replace(failure, detail=None))
    if isinstance(ended, BenchmarkRecord):
        ended = _with_its_cause(ended, records, failure.code)
    changes: dict[str, Any] = dict.fromkeys(jobs[jobs.index(job) + 1 :])
    changes[job] = ended
    return dataclasses.replace(bare, **changes)


def _with_its_cause(bare: BenchmarkRecord, records: Records, code: Code) -> BenchmarkRecord:
    assert records.benchmark is not None
    challenge = records.setup.challenge
    found = track_of(challenge).scoring[records.setup.scoring_version](challenge, records)
    if code is Code.BELOW_FLOOR:
        return replace(bare, missed_floors=found.missed_floors or records.benchmark.missed_floors)
    if code is Code.TOO_NOISY:
        source = found.noise.source if found.noise else records.benchmark.noise_source
        return replace(bare, noise_source=source)
    return bare
