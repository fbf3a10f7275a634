"""Copies a side's code into the run folder, so that what is judged cannot change under the run."""

from pathlib import Path

from mlx_referee.contest.tracks import track_of
from mlx_referee.contest.tracks.track import BASELINE_FILES
from mlx_referee.errors import Code, RunError, UsageError
from mlx_referee.formats.challenge import Challenge
from mlx_referee.isolation.checkout import copy_as_committed
from mlx_referee.storage import trees


def snapshot_code(challenge: Challenge, source: Path, target: Path) -> None:
    names = check_code(challenge, source)
    copy_as_committed(source, names, target)


def check_baseline(challenge: Challenge, source: Path) -> list[str]:
    """List the files of the baseline of the challenge in `source`, or refuse it."""
    baseline = source / "baseline"
    try:
        return _checked_files(challenge, baseline, required=BASELINE_FILES)
    except RunError as error:
        raise UsageError(f"{baseline}: {error.detail}") from None


def check_code(challenge: Challenge, source: Path) -> list[str]:
    """List the files of the submission in `source`, or refuse it."""
    return _checked_files(challenge, source, required=track_of(challenge).required_files)


def _checked_files(challenge: Challenge, source: Path, required: tuple[str, ...]) -> list[str]:
    if not source.is_dir():
        raise RunError(Code.SUBMISSION_INVALID, f"There is no folder {source.name!a}.")
    try:
        names = trees.list_files(source, challenge.limits.submission_mb * 1e6, skip=trees.LITTER)
    except trees.TreeError as error:
        raise RunError(Code.SUBMISSION_INVALID, f"The folder is refused: {error}.") from None
    if missing := [name for name in required if name not in names]:
        raise RunError(Code.SUBMISSION_INVALID, f"Add the missing {' and '.join(missing)}.")
    return names
