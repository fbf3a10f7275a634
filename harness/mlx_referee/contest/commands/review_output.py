"""The folder that gets a review: one of its own, or the public folder of the run that it is for."""

from pathlib import Path

from mlx_referee.contest.jobs.folder import add_to_public
from mlx_referee.errors import UsageError
from mlx_referee.formats.documents import read_document, write_document
from mlx_referee.formats.public import SCORE_FILE, check_destination, read_records
from mlx_referee.formats.review import FILE_NAME, Review, digest_of_rules
from mlx_referee.formats.score import Score


def check_out(out: Path, *, submission: str, bundle: str | None, rules: str | None) -> None:
    """Refuse a public folder whose run scored something other than what has these digests."""
    check_destination(out)
    if not _holds_a_run(out):
        return
    scored = read_document(Score, out / SCORE_FILE).digests
    if scored is None or scored.submission != submission:
        raise UsageError(f"--out {out}: holds a run of another submission. Name another folder.")
    challenge = read_records(out).setup.challenge
    if rules != digest_of_rules(challenge.review.rules):
        raise UsageError(f"--out {out}: holds a run under other review.rules. Name another folder.")
    is_of_a_drafter = rules is None  # only a drafter's review searches for held-out data
    if is_of_a_drafter and scored.bundle not in (None, bundle):
        raise UsageError(f"--out {out}: holds a run on held-out data. Give its --private.")


def deliver(review: Review, out: Path) -> None:
    if _holds_a_run(out):
        add_to_public(out, review)
    else:
        write_document(out / FILE_NAME, review)


def _holds_a_run(out: Path) -> bool:
    return (out / SCORE_FILE).exists()
