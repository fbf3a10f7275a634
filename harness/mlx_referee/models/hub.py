"""Pinned files from Hugging Face: listed once, and checksummed whenever they may have changed."""

import hashlib
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

import httpx2
import huggingface_hub as hf
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
)
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from mlx_referee.errors import Code, RefereeError, RunError
from mlx_referee.progress import Progress
from mlx_referee.storage.digests import known_sha256, move_known
from mlx_referee.storage.trees import link_or_copy, remove_tree

_log = logging.getLogger(__name__)
T = TypeVar("T")
MAX_WAIT_SECONDS = 330
"""For one request. The hub counts requests in windows of five minutes."""
_UNSTATED_WAIT_SECONDS = 30
_REFUSALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)


class NotOnHubError(RefereeError):
    """The hub answered that it has no such thing for us. Whoever named it is at fault."""


class _RateLimitedError(Exception):
    def __init__(self, seconds: int) -> None:
        self.seconds = seconds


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
    return str(_ask(repo, lambda: hf.model_info(repo, revision=revision)).sha)


def list_files(
    repo: str, revision: str, folder: str | None = None, anonymous: bool = False
) -> list[RemoteFile]:
    """List a folder. What a contestant names is `anonymous`: no organiser's token or cache."""
    token = False if anonymous else None
    items = _ask(
        f"{repo} at {revision}",
        lambda: list(hf.list_repo_tree(repo, folder, revision=revision, token=token)),
    )
    return [
        RemoteFile(
            repo,
            revision,
            item.path,
            item.size,
            item.lfs.sha256 if item.lfs else item.blob_id,
            anonymous,
        )
        for item in items
        if isinstance(item, hf.RepoFile)
    ]


def fetch(file: RemoteFile, path: Path, progress: Progress) -> str:
    """Make `path` an intact copy of `file`, and return its SHA-256. The caller holds a lock."""
    if not path.exists() and (known := _in_library_cache(file)):
        link_or_copy(known, path)
    if digest := _verified(file, path):
        _log.debug("%s of %s is cached and intact.", file.name, file.repo)
        return digest
    remove_tree(path)
    try:
        return _download(file, path, progress)
    except RunError as error:  # the library resumes a cut connection, but not a server's error
        if isinstance(error.__cause__, _RateLimitedError):
            raise
        return _download(file, path, progress)


def bytes_to_fetch(file: RemoteFile, path: Path) -> int:
    """Return the room that `fetch` will need. `path`'s folder must exist."""
    known = _in_library_cache(file)
    linkable = known is not None and known.stat().st_dev == path.parent.stat().st_dev
    return 0 if linkable or path.exists() else file.size


def _in_library_cache(file: RemoteFile) -> Path | None:
    if file.anonymous:
        return None
    known = hf.try_to_load_from_cache(file.repo, file.name, revision=file.revision)
    return Path(known).resolve() if isinstance(known, str) else None


def _verified(file: RemoteFile, path: Path) -> str | None:
    if not path.is_file() or path.stat().st_size != file.size:
        return None
    digest = known_sha256(path)
    if digest == file.checksum:
        return digest
    with path.open("rb") as content:
        blob = hashlib.file_digest(content, lambda: hashlib.sha1(b"blob %d\0" % file.size))
    return digest if blob.hexdigest() == file.checksum else None


def _download(file: RemoteFile, path: Path, progress: Progress) -> str:
    _log.debug("Downloading %s of %s, %d bytes.", file.name, file.repo, file.size)
    if file.size > 10e6:
        progress.stage(f"Downloading {file.size / 1e6:,.0f} MB", file.size)
    # An empty folder stands in for the library's cache too, which holds the organiser's files.
    remove_tree(staging := path.with_name(f"{path.name}.partial"))
    try:
        arrived = _ask(
            f"{file.name} in {file.repo}",
            lambda: hf.hf_hub_download(
                file.repo,
                file.name,
                revision=file.revision,
                token=False if file.anonymous else None,
                cache_dir=staging,
                local_dir=staging,
                tqdm_class=_meter(file, progress),
            ),
        )
        if (digest := _verified(file, Path(arrived))) is None:
            raise RunError(Code.DOWNLOAD_FAILED, f"{file.name} does not match its checksum.")
        move_known(Path(arrived), path, digest)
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


def _ask(what: str, request: Callable[[], T]) -> T:
    """Make a request, and wait out a rate limit."""
    waited = 0
    while True:
        try:
            with _explaining(what):
                return request()
        except _RateLimitedError as limit:
            if (waited := waited + limit.seconds) > MAX_WAIT_SECONDS:
                raise RunError(
                    Code.DOWNLOAD_FAILED,
                    f"{what}: Hugging Face's rate limit did not lift (HTTP 429). Try again later."
                    " Without HF_TOKEN, everyone at this address shares one limit.",
                ) from limit
            _log.warning("Waiting %d s for Hugging Face's rate limit to lift.", limit.seconds)
            time.sleep(limit.seconds)


def _stop_at_a_rate_limit(response: httpx2.Response) -> None:
    """Take over from the library, which either gives up early or waits in silence."""
    if response.status_code != HTTPStatus.TOO_MANY_REQUESTS:
        return
    limit = parse_ratelimit_headers(response.headers)
    after = response.headers.get("Retry-After", "")
    if limit is not None and limit.remaining == 0:
        raise _RateLimitedError(limit.reset_in_seconds + 1)
    raise _RateLimitedError(int(after) + 1 if after.isdecimal() else _UNSTATED_WAIT_SECONDS)


@contextmanager
def _explaining(what: str) -> Iterator[None]:
    session = hf.get_session()
    session.timeout = httpx2.Timeout(max(hf.constants.HF_HUB_DOWNLOAD_TIMEOUT, 30))
    session.event_hooks["response"] = [_stop_at_a_rate_limit]
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # its warnings quote signed URLs
    try:
        yield
    except HFValidationError:
        raise NotOnHubError(f"{what} is not a valid name on Hugging Face. Correct it.") from None
    except (httpx2.HTTPError, OSError, RuntimeError) as error:  # the last is Xet's
        if getattr(error, "errno", None):
            raise  # this machine's fault, such as a full disk
        cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else error
        if not isinstance(cause, HfHubHTTPError):
            raise RunError(Code.DOWNLOAD_FAILED, f"{what}: {type(cause).__name__}.") from None
        if isinstance(cause, GatedRepoError):
            raise NotOnHubError(
                f"{what} is gated. Accept its terms on Hugging Face, and set HF_TOKEN to a token of"
                " that account."
            ) from None
        _stop_at_a_rate_limit(cause.response)  # after a failed connection, the session is new
        if (status := cause.response.status_code) in _REFUSALS:
            raise NotOnHubError(
                f"Hugging Face has no {what} that you may read (HTTP {status}). Check the name and"
                " the revision; a gated or private repository needs HF_TOKEN."
            ) from None
        raise RunError(Code.DOWNLOAD_FAILED, f"{what}: HTTP {status}.") from None
