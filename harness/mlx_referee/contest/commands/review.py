"""`referee review`: review a submission or an unfinished run, or add verdicts to a review."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from mlx_referee.contest.commands.options import ReviewOptions
from mlx_referee.contest.commands.review_output import check_out, deliver
from mlx_referee.contest.commands.review_steps import DrafterReview, ReviewSteps, RuntimeReview
from mlx_referee.contest.commands.review_verdicts import check_open, check_verdicts, parse_verdicts
from mlx_referee.contest.decide import is_reviewed
from mlx_referee.contest.jobs import setup
from mlx_referee.contest.jobs.folder import RunFolder, open_run_folder
from mlx_referee.contest.jobs.options import RunOptions
from mlx_referee.contest.tracks.review.judgement import with_verdicts
from mlx_referee.errors import DocumentError, UsageError
from mlx_referee.formats.challenge import FILE_NAME, Challenge, read_challenge_to_run
from mlx_referee.formats.documents import read_document
from mlx_referee.formats.review import FILE_NAME as REVIEW_FILE
from mlx_referee.formats.review import MaintainerVerdict, Review, review_faults
from mlx_referee.progress import Progress
from mlx_referee.storage.cache import removed_if_killed

__all__ = ["ReviewStep", "amend", "parse_verdicts", "review_alone", "review_run"]

ReviewStep = Literal["fetch", "gather", "judge"]


def review_alone(run: RunOptions, options: ReviewOptions, progress: Progress) -> Review:
    """Review in a run of its own, which never gets as far as a score."""
    _require_a_review(read_challenge_to_run(run.challenge), run.challenge / FILE_NAME)
    with open_run_folder(None) as folder:
        folder.reset()
        setup.run(run, folder, progress)
        steps = _steps(folder, options, progress)
        steps.fetch()
        steps.gather()
        return steps.judge()


def review_run(
    work: Path, step: ReviewStep | None, options: ReviewOptions, progress: Progress
) -> Review | None:
    """Review between two jobs of a run, while its private half is there.

    With no `step`, take all three. Only the last step gives a review.
    """
    with open_run_folder(work) as folder, removed_if_killed(folder.private):
        if not (folder.started and folder.private.exists()):
            raise UsageError(f"--work {work}: holds no unfinished run. Run `referee setup` first.")
        record = folder.records().setup
        # A workflow asks for each step, whether or not the challenge has a review.
        may_skip = step is not None and not options.verdicts
        if may_skip and not is_reviewed(record.challenge):
            progress.note("The review is skipped: the challenge has no review.rules.")
            return None
        _require_a_review(record.challenge, work)
        if not record.asks_questions:
            progress.note("The review is skipped here: the first shard has it.")
            return None

        steps = _steps(folder, options, progress)
        if step in (None, "fetch"):
            steps.fetch()
        if step in (None, "gather"):
            steps.gather()
        if step in (None, "judge"):
            review = steps.judge()
            folder.checkpoint(review)
            return review
        return None


def amend(out: Path, verdicts: Mapping[str, MaintainerVerdict]) -> Review:
    """Add a maintainer's verdicts to the review that is already in `out`."""
    path = out / REVIEW_FILE
    if not path.is_file():
        raise UsageError(f"--out {out}: has no {REVIEW_FILE}. Review without --verdicts first.")
    review = read_document(Review, path)
    faults = [f"{fault} Review it again." for fault in review_faults(review)]
    if faults:
        raise DocumentError(path, *faults)
    check_verdicts(verdicts, submission=review.submission, checks=review.by_name())
    check_open(verdicts, review)
    check_out(out, submission=review.submission, bundle=review.bundle, rules=review.rules_digest)
    amended = with_verdicts(review, verdicts)
    deliver(amended, out)
    return amended


def _require_a_review(challenge: Challenge, source: Path) -> None:
    if not is_reviewed(challenge):
        raise UsageError(
            f"{source}: only a draft challenge has a review, or one with review.rules. State some."
        )


def _steps(folder: RunFolder, options: ReviewOptions, progress: Progress) -> ReviewSteps:
    if folder.records().setup.challenge.review.rules:  # a drafter has its four checks instead
        return RuntimeReview(folder, options, progress)
    return DrafterReview(folder, options, progress)
