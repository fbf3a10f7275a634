"""Fetches the files that a submission names in submission.toml."""

from pathlib import Path, PurePosixPath

from mlx_referee.errors import Code, RunError, UsageError
from mlx_referee.formats import submission
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.documents import read_document
from mlx_referee.progress import Progress
from mlx_referee.services import hub
from mlx_referee.storage import trees
from mlx_referee.storage.cache import area_lock, cache_area, keep_newest

CACHED_FILES = 100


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
    target, where = code / file.path, f"{submission.FILE_NAME}: {file.path}"
    if target.exists() or any(parent.is_file() for parent in target.parents):
        raise UsageError(f"{where}: is already taken by another file. Choose another path.")
    folder = PurePosixPath(file.filename).parent
    listing = hub.list_files(
        file.repo, file.revision, str(folder) if folder.name else None, anonymous=True
    )
    remote = next((item for item in listing if item.name == file.filename), None)
    if remote is None:
        raise UsageError(f"{where}: {file.repo} has no {file.filename} at that revision.")
    if remote.size > room:
        raise UsageError(f"{where}: takes the submission over limits.submission_mb.")
    with area_lock("files"):
        cached = cache_area("files") / trees.digest_of(remote.checksum)
        if (digest := hub.fetch(remote, cached, progress)) != file.sha256:
            raise UsageError(f"{where}: sha256 is wrong; the file's is {digest}.")
        cached.touch()
        trees.link_or_copy(cached, target)
        keep_newest("files", CACHED_FILES)
    return remote.size
