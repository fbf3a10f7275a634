"""Pinned files from Hugging Face: listed once, and checksummed whenever they may have changed."""

import hashlib
import io
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

import huggingface_hub as hf
import tenacity
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from mlx_referee.errors import Code, RunError
from mlx_referee.models.hub_requests import HubRateLimitError, ask_hub
from mlx_referee.models.hub_requests import NotOnHubError as NotOnHubError
from mlx_referee.progress import Progress
from mlx_referee.storage.digests import known_sha256, move_known
from mlx_referee.storage.trees import link_or_copy, remove_tree

T = TypeVar("T")

_log = logging.getLogger(__name__)
_DOWNLOAD_ATTEMPTS = 2
"""The library resumes a cut connection, but does not try again after a server's error."""
_ANNOUNCED_BYTES = 10e6
"""A larger download is shown as a stage of its own."""


@dataclass(frozen=True)
class RemoteFile:
    """`checksum` is a SHA-256, or for a file that git holds itself, its blob id."""

    repo: str
    revision: str
    name: str
    size: int
    checksum: str
    anonymous: bool = False

    @property
    def masked(self) -> bool:
        """Without access to a gated repository, its listing has asterisks for checksums."""
        return "*" in self.checksum


def resolve_revision(repo: str, revision: str | None) -> str:
    """Return the commit that a revision names. With none, it is the newest."""
    info = ask_hub(repo, lambda: hf.model_info(repo, revision=revision))
    return str(info.sha)


def list_files(
    repo: str,
    revision: str,
    folder: str | None = None,
    anonymous: bool = False,
    *,
    recursive: bool = False,
) -> list[RemoteFile]:
    """List a folder. What a contestant names is `anonymous`: no organiser's token or cache."""
    token = False if anonymous else None
    items = ask_hub(
        f"{repo} at {revision}",
        lambda: list(
            hf.list_repo_tree(repo, folder, recursive=recursive, revision=revision, token=token)
        ),
    )
    return [
        RemoteFile(
            repo=repo,
            revision=revision,
            name=item.path,
            size=item.size,
            checksum=item.lfs.sha256 if item.lfs else item.blob_id,
            anonymous=anonymous,
        )
        for item in items
        if isinstance(item, hf.RepoFile)
    ]


def fetch(file: RemoteFile, path: Path, progress: Progress) -> str:
    """Make `path` an intact copy of `file`, and return its SHA-256. The caller holds a lock."""
    if not path.exists():
        cached = _in_library_cache(file)
        if cached is not None:
            link_or_copy(cached, path)
    if digest := _sha256_if_intact(file, path):
        _log.debug("%s of %s is cached and intact.", file.name, file.repo)
        return digest
    remove_tree(path)
    return _download(file, path, progress)


def read_start(file: RemoteFile, read: Callable[[IO[bytes]], T]) -> T:
    """Download only as much of a file as `read` takes. No checksum covers that."""
    url = hf.hf_hub_url(file.repo, file.name, revision=file.revision)

    def request() -> T:
        session = hf.get_session()
        with session.stream("GET", url, headers=build_hf_headers(), follow_redirects=True) as reply:
            hf.hf_raise_for_status(reply)
            return read(io.BufferedReader(_BlockStream(reply.iter_bytes())))

    return ask_hub(f"{file.name} in {file.repo}", request)


class _BlockStream(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._block = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if size := self._block.readinto(buffer):
            return size
        self._block = io.BytesIO(next(self._blocks, b""))
        return self._block.readinto(buffer)


def bytes_to_fetch(file: RemoteFile, path: Path) -> int:
    """Return the room that `fetch` will need. `path`'s folder must exist."""
    if path.exists():
        return 0
    cached = _in_library_cache(file)
    can_link = cached is not None and cached.stat().st_dev == path.parent.stat().st_dev
    return 0 if can_link else file.size


def _in_library_cache(file: RemoteFile) -> Path | None:
    if file.anonymous:
        return None
    cached = hf.try_to_load_from_cache(file.repo, file.name, revision=file.revision)
    return Path(cached).resolve() if isinstance(cached, str) else None


def _sha256_if_intact(file: RemoteFile, path: Path) -> str | None:
    if not path.is_file() or path.stat().st_size != file.size:
        return None
    digest = known_sha256(path)
    if digest == file.checksum or _git_blob_id(path, file.size) == file.checksum:
        return digest
    return None


def _git_blob_id(path: Path, size: int) -> str:
    header = b"blob %d\0" % size
    with path.open("rb") as content:
        return hashlib.file_digest(content, lambda: hashlib.sha1(header)).hexdigest()


def _is_worth_another_download(error: BaseException) -> bool:
    """A rate limit is not: `ask_hub` has already waited as long as it may."""
    return isinstance(error, RunError) and not isinstance(error, HubRateLimitError)


@tenacity.retry(
    retry=tenacity.retry_if_exception(_is_worth_another_download),
    stop=tenacity.stop_after_attempt(_DOWNLOAD_ATTEMPTS),
    reraise=True,
)
def _download(file: RemoteFile, path: Path, progress: Progress) -> str:
    _log.debug("Downloading %s of %s, %d bytes.", file.name, file.repo, file.size)
    if file.size > _ANNOUNCED_BYTES:
        progress.stage(f"Downloading {file.size / 1e6:,.0f} MB", file.size)
    staging = path.with_name(f"{path.name}.partial")

    def request() -> Path:
        downloaded = hf.hf_hub_download(
            file.repo,
            file.name,
            revision=file.revision,
            token=False if file.anonymous else None,
            cache_dir=staging,  # empty, unlike the library's own, which holds the organiser's files
            local_dir=staging,
            tqdm_class=_meter(file, progress),
        )
        return Path(downloaded)

    remove_tree(staging)
    try:
        downloaded = ask_hub(f"{file.name} in {file.repo}", request)
        digest = _sha256_if_intact(file, downloaded)
        if digest is None:
            raise RunError(Code.DOWNLOAD_FAILED, f"{file.name} does not match its checksum.")
        move_known(downloaded, path, digest)
        return digest
    finally:
        remove_tree(staging)


def _meter(file: RemoteFile, progress: Progress) -> type[tqdm]:
    """Make a silent progress bar that reports to `progress`, and stops an oversized download."""

    class Meter(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(disable=True)  # type: ignore[no-untyped-call]
            self.counts = "downloading bytes" not in options["desc"]  # Xet opens a second bar

        def update(self, n: float = 1) -> None:
            self.n += n
            if self.counts and self.n > file.size:
                raise RunError(Code.DOWNLOAD_FAILED, f"{file.name} is larger than it is listed.")
            progress.advance(n if self.counts else 0)

    return Meter
