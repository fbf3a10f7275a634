"""Copies a submission into the run: from a folder or a commit, with its large files."""

import os
import re
from pathlib import Path, PurePosixPath

from mlx_referee.contest.jobs.options import RunOptions
from mlx_referee.contest.snapshot import check_code, snapshot_code
from mlx_referee.errors import Code, RunError, UsageError
from mlx_referee.formats import submission
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.documents import read_document
from mlx_referee.isolation.git import Repository
from mlx_referee.isolation.overlay import lay_over, refuse_other_changes
from mlx_referee.models import hub
from mlx_referee.progress import Progress
from mlx_referee.storage import trees
from mlx_referee.storage.cache import area_lock, cache_area, keep_newest

CACHED_FILES = 100
_FULL_SHA = re.compile(r"[0-9a-fA-F]{40}")
_FILE_TIME = 946_684_800  # 2000, since a zip file cannot hold a time before 1980


def candidate_commit(options: RunOptions, repository: Repository | None) -> str | None:
    """Return the commit that the candidate comes from, if it comes from one."""
    ref = options.ref
    number = options.pull_request
    if options.submission is not None and not options.submission.is_dir():
        raise UsageError(f"--submission {options.submission}: is not a folder. Check the path.")
    if number is not None and not _FULL_SHA.fullmatch(ref or ""):
        raise UsageError("--pull-request needs --ref with the full SHA of the reviewed commit.")
    if ref is None:
        if repository is None or options.submission is not None:
            return None
        return repository.clean_head()
    if repository is None:
        raise UsageError(
            f"--ref: {options.challenge} is not in a git repository. Use --submission."
        )
    head = None if number is None else repository.fetch_pull_request(number)
    commit = repository.resolve(ref)
    if head is not None and (commit != ref.lower() or not repository.leads_to(ref, head)):
        raise UsageError(f"--ref {ref}: is not in pull request {number}. Review its present head.")
    if commit is None:
        raise UsageError(f"--ref {ref!a}: is no commit in this repository. Fetch it first.")
    return commit


def copy_candidate(
    challenge: Challenge,
    options: RunOptions,
    repository: Repository | None,
    commit: str | None,
    target: Path,
) -> None:
    if options.ref is not None and repository is not None and commit is not None:
        refuse_other_changes(repository, challenge, commit)
        lay_over(repository, challenge, commit, target)
        check_code(challenge, target)
    else:
        snapshot_code(challenge, options.submission or options.challenge / "submission", target)


def copy_rival(
    challenge: Challenge, against: str, repository: Repository | None, target: Path
) -> None:
    """Copy a folder or a commit. A record holder's may be in a pull request, never merged."""
    try:
        if Path(against).is_dir():
            snapshot_code(challenge, Path(against), target)
            return
        commit = _find_commit(repository, against) if repository else None
        if repository is None or not commit:
            raise UsageError(f"--against {against!a}: is neither a folder nor a commit here.")
        lay_over(repository, challenge, commit, target)
        check_code(challenge, target)
    except RunError as error:
        raise error.blamed_on(Code.RIVAL_FAILED) from None


def _find_commit(repository: Repository, ref: str) -> str | None:
    commit = repository.resolve(ref)
    if not commit and _FULL_SHA.fullmatch(ref):
        return repository.fetch(ref)
    return commit


def erase_history(code: Path) -> None:
    """Give a side's files the same times and modes, whenever and however they were copied."""
    for path in (*code.rglob("*"), code):
        path.chmod(0o755 if os.access(path, os.X_OK) else 0o644)
        os.utime(path, (_FILE_TIME, _FILE_TIME))


def fetch_large_files(challenge: Challenge, code: Path, progress: Progress) -> None:
    """Add the files that submission.toml names. They count towards the submission's size."""
    manifest = code / submission.FILE_NAME
    if not manifest.exists():
        return
    room = challenge.limits.submission_mb * 1e6 - trees.disk_use(code)
    try:
        for file in read_document(submission.Submission, manifest).files:
            room -= _fetch(file, code, room, progress)
    except (UsageError, hub.NotOnHubError) as error:
        raise RunError(Code.SUBMISSION_INVALID, str(error).replace(f"{code}/", "")) from None


def _fetch(file: submission.LargeFile, code: Path, room: float, progress: Progress) -> int:
    """Add one large file to the code, if it fits in `room` bytes, and return its size."""
    target = code / file.path
    where = f"{submission.FILE_NAME}: {file.path}"
    if target.exists() or any(parent.is_file() for parent in target.parents):
        raise UsageError(f"{where}: is already taken by another file. Choose another path.")
    remote_folder = PurePosixPath(file.filename).parent
    subfolder = str(remote_folder) if remote_folder.name else None
    listing = hub.list_files(file.repo, file.revision, subfolder, anonymous=True)
    remote = next((item for item in listing if item.name == file.filename), None)
    if remote is None:
        raise UsageError(f"{where}: {file.repo} has no {file.filename} at that revision.")
    if remote.size > room:
        raise UsageError(f"{where}: takes the submission over limits.submission_mb.")
    with area_lock("files"):
        cached = cache_area("files") / trees.digest_of(remote.checksum)
        digest = hub.fetch(remote, cached, progress)
        if digest != file.sha256:
            raise UsageError(f"{where}: sha256 is wrong; the file's is {digest}.")
        cached.touch()
        trees.link_or_copy(cached, target)
        keep_newest("files", CACHED_FILES)
    return remote.size
