"""Runs jobs in order. However one ends, the public folder gets a valid score.json."""

import traceback
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from mlx_referee.errors import Code, RunError, UsageError
from mlx_referee.formats.public import check_destination, export
from mlx_referee.formats.records import BenchmarkRecord, Job, JobRecord, TransformRecord
from mlx_referee.formats.score import Score
from mlx_referee.formats.text import neutralise
from mlx_referee.interrupts import Interrupted, uninterrupted
from mlx_referee.jobs.benchmark import benchmark
from mlx_referee.jobs.folder import RunFolder, open_run_folder
from mlx_referee.jobs.options import Options
from mlx_referee.jobs.setup import setup
from mlx_referee.jobs.transform import transform
from mlx_referee.progress import Progress
from mlx_referee.verdict import decide, failure_of

JOBS: dict[Job, Callable[[Options, RunFolder, Progress], None]] = {
    "setup": setup,
    "transform": transform,
    "benchmark": benchmark,
}
_EMPTY: dict[Job, JobRecord] = {"transform": TransformRecord(), "benchmark": BenchmarkRecord()}


def run_jobs(jobs: Sequence[Job], options: Options, progress: Progress) -> Score:
    """The private half is wiped as soon as no job is left that could use it."""
    with open_run_folder(options.work) as folder:
        if jobs[0] == "setup":
            folder.reset()
        else:
            score = _resume(jobs[0], options, folder)
            if not awaits_a_job(score):
                return score
        keep = False
        try:
            if options.out is not None:
                check_destination(options.out)
            for job in jobs:
                score = _run_job(job, options, folder, progress)
                if not awaits_a_job(score):
                    break
            keep = awaits_a_job(score)
        finally:
            if not keep:
                folder.wipe()
        return score


def awaits_a_job(score: Score) -> bool:
    return score.failure is not None and score.failure.code is Code.UNFINISHED


def _resume(job: Job, options: Options, folder: RunFolder) -> Score:
    """Check that `job` is the next one. After a failure, later jobs only repeat the verdict."""
    if not folder.started:
        raise UsageError(f"--work {options.work}: holds no run. Run `referee setup` first.")
    records = folder.records()
    score = decide(records.setup.challenge, records)
    if options.quick and records.setup.mode != "quick":
        raise UsageError("--quick: this run was set up without it. Pass it to `referee setup`.")
    if score.failure is not None and awaits_a_job(score):
        if score.failure.job != job:
            raise UsageError(f"The next job of this run is `referee {score.failure.job}`.")
        if records.jobs[job] is not None or not folder.private.exists():
            folder.wipe()
            raise UsageError("This run was killed or cleaned. Start again with `referee setup`.")
    return score


def _run_job(job: Job, options: Options, folder: RunFolder, progress: Progress) -> Score:
    try:
        JOBS[job](options, folder, progress)
    except Interrupted:
        if folder.started:
            _conclude(job, RunError(Code.INTERRUPTED), options, folder)
        raise
    except UsageError:
        raise
    except Exception as error:
        if not folder.started:
            raise
        return _conclude(job, _as_run_error(error), options, folder)
    return _conclude(job, None, options, folder)


def _as_run_error(error: Exception) -> RunError:
    if isinstance(error, RunError):
        return error
    if isinstance(error, OSError):
        return RunError(Code.ENVIRONMENT_BROKEN, str(error))
    return RunError(Code.INTERNAL_ERROR, "".join(traceback.format_exception(error)))


def _conclude(job: Job, error: RunError | None, options: Options, folder: RunFolder) -> Score:
    with uninterrupted():
        if error is not None:
            failure = failure_of(error.code, job, neutralise(error.detail) or None)
            folder.write(replace(folder.records().jobs[job] or _EMPTY[job], failure=failure))
        records = folder.records()
        score = decide(records.setup.challenge, records)
        folder.write(score)
        if options.out is not None:
            export(folder.public, options.out)
    return score
