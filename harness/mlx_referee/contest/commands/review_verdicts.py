"""A maintainer's verdicts on open checks, and where a review is written."""

import math
import re
from pathlib import Path

from mlx_referee.contest.jobs.folder import add_to_public
from mlx_referee.contest.tracks.draft.review.report import with_verdicts
from mlx_referee.errors import DocumentError, UsageError
from mlx_referee.formats.documents import read_document, write_document
from mlx_referee.formats.public import SCORE_FILE, check_destination
from mlx_referee.formats.review import (
    CHECKS,
    FILE_NAME,
    LOGIN,
    CheckName,
    MaintainerVerdict,
    Review,
    review_faults,
)
from mlx_referee.formats.score import Score
from mlx_referee.storage import trees

Verdicts = dict[CheckName, MaintainerVerdict]


def parse(
    typed: str | None, by: str | None, digest: str | None, submission: Path | None
) -> Verdicts:
    if typed is None:
        return {}
    if by is None or not re.fullmatch(LOGIN, by):
        raise UsageError("--verdicts needs --by with the maintainer's GitHub login.")
    digest = _digest_of(submission) if submission else (digest or "").lower()
    if not re.fullmatch("[0-9a-f]{64}", digest):
        raise UsageError("--verdicts needs the --submission that you read, or its --digest.")
    verdicts: Verdicts = {}
    for verdict in typed.lower().split(","):
        name, _, word = (part.strip() for part in verdict.partition("="))
        check = next((check for check in CHECKS if check == name), None)
        if check is None or check in verdicts or word not in ("pass", "fail"):
            raise UsageError(
                f"--verdicts: cannot use {verdict[:80]!a}. Write CHECK=pass or CHECK=fail, at most"
                f" once for each of {', '.join(CHECKS)}."
            )
        verdicts[check] = MaintainerVerdict(passed=word == "pass", by=by, submission=digest)
    return verdicts


def _digest_of(submission: Path) -> str:
    if not submission.is_dir():
        raise UsageError(f"--submission {submission}: is not a folder. Check the path.")
    try:
        names = trees.list_files(submission, math.inf, skip=trees.LITTER)
    except trees.TreeError as error:
        raise UsageError(f"--submission {submission}: {error}. Name the reviewed one.") from None
    return trees.tree_digest(submission, names)


def check_subject(verdicts: Verdicts, submission: str) -> None:
    if any(verdict.submission != submission for verdict in verdicts.values()):
        raise UsageError(
            f"--verdicts: are on another submission than {submission}, which is under review."
            " Read that one, and name it."
        )


def amend(out: Path, verdicts: Verdicts) -> Review:
    if not (path := out / FILE_NAME).is_file():
        raise UsageError(f"--out {out}: has no {FILE_NAME}. Review without --verdicts first.")
    review = read_document(Review, path)
    if faults := list(review_faults(review)):
        raise DocumentError(path, *(f"{fault} Review it again." for fault in faults))
    check_subject(verdicts, review.submission)
    for name, check in review.checks.by_name().items():
        if name in verdicts and check.decided_by in ("evidence", "reviewer"):
            raise UsageError(
                f"--verdicts: {name} is not open; the {check.decided_by} decided it. Leave it out."
            )
    check_out(out, review.submission, review.bundle)
    deliver(amended := with_verdicts(review, verdicts), out)
    return amended


def check_out(out: Path, submission: str, bundle: str | None) -> None:
    """A run's public folder takes only a review of what that run scored."""
    check_destination(out)
    if not (out / SCORE_FILE).exists():
        return
    digests = read_document(Score, out / SCORE_FILE).digests
    if digests is None or digests.submission != submission:
        raise UsageError(f"--out {out}: holds a run of another submission. Name another folder.")
    if digests.bundle not in (None, bundle):
        raise UsageError(f"--out {out}: holds a run on held-out data. Give its --private.")


def deliver(review: Review, out: Path) -> None:
    if (out / SCORE_FILE).exists():
        add_to_public(out, review)
    else:
        write_document(out / FILE_NAME, review)
