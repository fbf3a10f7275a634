"""Runs jobs in order. However one ends, the public folder is valid and the private half is gone."""

import logging
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from msgspec.structs import replace

from mlx_referee.contest.decide import failure_of
from mlx_referee.contest.jobs.folder import LeakError, RunFolder, open_run_folder, write_score
from mlx_referee.contest.jobs.options import RunOptions
from mlx_referee.contest.validation.validate import Validation, validate
from mlx_referee.errors import Code, Exit, RefereeError, RunError, UsageError
from mlx_referee.formats.public import check_destination, export
from mlx_referee.formats.records import JOB_RECORDS, Job
from mlx_referee.formats.score import Score
from mlx_referee.formats.text import neutralise
from mlx_referee.interrupts import Interrupted, uninterrupted
from mlx_referee.progress import Progress
from mlx_referee.storage.cache import removed_if_killed

_log = logging.getLogger(__name__)
JOBS = tuple(JOB_RECORDS)
"""Each is a module here with a `run`. The sixth, validate, follows whichever one ends the run."""
IN_THE_LOG = "The run's log has the details."
BEFORE_HIDDEN_DATA = "This was before it was given any hidden data."
_SET_UP_WITHOUT_IT = "this run was set up without it. Pass it to `referee setup`."
_NEVER_QUOTE_A_SUBMISSION = (Code.BASELINE_FAILED, Code.NO_SANDBOX, Code.PRIVATE_UNAVAILABLE)


def run_jobs(jobs: Sequence[Job], options: RunOptions, progress: Progress) -> Score:
    """Run the jobs, and wipe the private half as soon as none is left that could use it."""
    if options.out is not None:
        check_destination(options.out)
    with open_run_folder(options.work) as folder:
        if jobs[0] != "setup":
            score = _resume(jobs[0], options, folder)
            if not awaits_a_job(score):
                return score
        keep = False
        try:
            with removed_if_killed(folder.private):
                if jobs[0] == "setup":
                    folder.reset()  # on a full disk, even this can fail halfway
                for job in jobs:
                    score = _run_job(job, options, folder, progress)
                    if not awaits_a_job(score):
                        folder.wipe()  # while a kill would still be cleaned up after
                        break
            keep = awaits_a_job(score)
        finally:
            if not keep:
                folder.wipe()
        return score


def awaits_a_job(score: Score) -> bool:
    return score.failure is not None and score.failure.code is Code.UNFINISHED


def _resume(job: Job, options: RunOptions, folder: RunFolder) -> Score:
    """Check that `job` is the next one. After a failure, later jobs only repeat the verdict."""
    if not folder.started:
        raise UsageError(f"--work {options.work}: holds no run. Run `referee setup` first.")
    records = folder.records()
    score = folder.score()
    if options.quick and records.setup.mode != "quick":
        raise UsageError(f"--quick: {_SET_UP_WITHOUT_IT}")
    if options.private is not None and not records.setup.hidden:
        raise UsageError(f"--private: {_SET_UP_WITHOUT_IT}")
    if score.failure is not None and awaits_a_job(score):
        if records.jobs[score.failure.job] is not None or not folder.private.exists():
            folder.wipe()
            raise UsageError("This run was killed or cleaned. Start again with `referee setup`.")
        if score.failure.job != job:
            raise UsageError(f"The next job of this run is `referee {score.failure.job}`.")
    return score


def _run_job(job: Job, options: RunOptions, folder: RunFolder, progress: Progress) -> Score:
    _log.debug("Starting the %s job in %s.", job, folder.root)
    try:
        import_module(f"mlx_referee.contest.jobs.{job}").run(options, folder, progress)
    except (Exception, Interrupted) as error:
        if not folder.started:
            if isinstance(error, Interrupted) and options.out is not None:
                export(folder.public, options.out)  # or an earlier result would stand for this run
            raise
        with uninterrupted(), _withdrawn_on_a_leak(options, folder):
            _record_failure(job, error, folder, progress)
            score = _publish(options, folder, progress)
        if isinstance(error, Interrupted | UsageError):
            raise
        return score
    with uninterrupted(), _withdrawn_on_a_leak(options, folder):
        return _publish(options, folder, progress)


@contextmanager
def _withdrawn_on_a_leak(options: RunOptions, folder: RunFolder) -> Iterator[None]:
    """Leave no file at all, here or in --out, if not even the failure can be published."""
    try:
        yield
    except LeakError:
        folder.clear_public()
        if options.out is not None:
            export(folder.public, options.out)
        raise RunError(
            Code.ARTIFACT_REFUSED,
            "The challenge's own rules or the runner's label trip the leak scan. Change them.",
        ) from None


def _record_failure(job: Job, error: BaseException, folder: RunFolder, progress: Progress) -> None:
    records = folder.records()
    code, detail = _classify(error)
    _log.debug("The %s job ended with %s.", job, code)
    if records.setup.hidden and code is Code.INTERNAL_ERROR:
        frames = "".join(traceback.format_tb(error.__traceback__))
        progress.warn(f"{type(error).__name__}, with its message withheld, at:\n{frames}")
        detail = ""
    elif records.hidden_data_given:
        detail = ""  # whoever wrote it had seen hidden data
    elif records.setup.hidden and detail and code not in _NEVER_QUOTE_A_SUBMISSION:
        # If words that a submission chose met the leak scan, it could test a guess by them.
        progress.quote("The details, which stay out of the public folder:", neutralise(detail))
        detail = IN_THE_LOG
    elif records.setup.hidden and code.exit is Exit.FAILED:
        detail = BEFORE_HIDDEN_DATA
    record = records.jobs[job] or JOB_RECORDS[job]()
    try:
        folder.write(record.ended_by(failure_of(code, job, neutralise(detail) or None)))
    except LeakError:
        folder.write(record.ended_by(failure_of(code, job)))


def _classify(error: BaseException) -> tuple[Code, str]:
    """Return the code of the failure that an error stands for, and its details."""
    if isinstance(error, Interrupted):
        return Code.INTERRUPTED, ""
    if isinstance(error, RunError):
        return error.code, error.detail
    if isinstance(error, UsageError):
        return Code.CHALLENGE_INVALID, ""
    if isinstance(error, OSError | RefereeError):
        return Code.ENVIRONMENT_BROKEN, str(error)
    return Code.INTERNAL_ERROR, "".join(traceback.format_exception(error))


def _publish(options: RunOptions, folder: RunFolder, progress: Progress) -> Score:
    write_score(folder.public)
    if not awaits_a_job(folder.score()):
        _validate_or_withdraw(folder, progress)
    if options.out is not None:
        export(folder.public, options.out)
    return folder.score()


def _validate_or_withdraw(folder: RunFolder, progress: Progress) -> None:
    """Validate the public folder while the private half is there to scan for, or empty it."""
    validation = _validate(folder)
    if not validation.faults:
        checks = sum(finding.outcome == "passed" for finding in validation.findings)
        progress.note(f"The public folder passed {checks} checks.")
        return
    for fault in validation.faults:
        progress.warn(f"{fault.subject}: {fault.rule}: {fault.note}")
    setup = folder.records().setup
    folder.clear_public()
    failure = failure_of(Code.ARTIFACT_REFUSED, "validate")
    folder.checkpoint(replace(setup, failure=failure, machine=None))
    if _validate(folder).faults:
        raise LeakError(Code.ARTIFACT_REFUSED)


def _validate(folder: RunFolder) -> Validation:
    private = str(folder.private) if folder.holds_a_bundle else None
    return validate(folder.public, private=private)
