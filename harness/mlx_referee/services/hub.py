"""Pinned files from Hugging Face: listed once, checksummed on every use, and resumed if cut off."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

import httpx2
import huggingface_hub as hf
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from mlx_referee.errors import Code, RefereeError, RunError
from mlx_referee.progress import Progress
from mlx_referee.storage.trees import file_sha256, link_or_copy

ATTEMPTS = 3
RETRY_SECONDS = 1.0
_REFUSALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)


class NotOnHubError(RefereeError):
    """The hub answered that it has no such thing for us. Whoever named it is at fault."""


@dataclass(frozen=True)
class RemoteFile:
    """`checksum` is a SHA-256, or for a file that git holds itself, its blob id."""

    repo: str
    revision: str
    name: str
    size: int
    checksum: str
    anonymous: bool = False


def resolve_revision(repo: str, revision: str | None) -> str:
    with _asking(repo):
        return str(hf.model_info(repo, revision=revision).sha)


def list_files(
    repo: str, revision: str, folder: str | None = None, anonymous: bool = False
) -> list[RemoteFile]:
    """What a contestant names is `anonymous`: the organiser's token and cache are not for that."""
    token = False if anonymous else None
    with _asking(f"{repo} at {revision}"):
        return [
            RemoteFile(
                repo,
                revision,
                item.path,
                item.size,
                item.lfs.sha256 if item.lfs else item.blob_id,
                anonymous,
            )
            for item in hf.list_repo_tree(repo, folder, revision=revision, token=token)
            if isinstance(item, hf.RepoFile)
        ]


def fetch(file: RemoteFile, path: Path, progress: Progress) -> str:
    """Make `path` an intact copy of `file`, and return its SHA-256. The caller holds a lock."""
    if not path.exists() and not file.anonymous:
        known = hf.try_to_load_from_cache(file.repo, file.name, revision=file.revision)
        if isinstance(known, str):
            link_or_copy(Path(known).resolve(), path)
    if digest := _verified(file, path):
        return digest
    path.unlink(missing_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    for _ in range(2):  # the part left by an earlier run may be the damaged part
        _download(file, partial, progress)
        if digest := _verified(file, partial):
            partial.replace(path)
            return digest
        partial.unlink()
    raise RunError(Code.DOWNLOAD_FAILED, f"{file.name} does not match its checksum.")


def _verified(file: RemoteFile, path: Path) -> str | None:
    if not path.is_file() or path.stat().st_size != file.size:
        return None
    digest = file_sha256(path)
    if digest == file.checksum:
        return digest
    with path.open("rb") as content:
        blob = hashlib.file_digest(content, lambda: hashlib.sha1(b"blob %d\0" % file.size))
    return digest if blob.hexdigest() == file.checksum else None


def _download(file: RemoteFile, partial: Path, progress: Progress) -> None:
    partial.parent.mkdir(parents=True, exist_ok=True)
    partial.touch()
    failures = 0
    while (before := partial.stat().st_size) < file.size:
        if file.size > 10e6:
            progress.stage(f"Downloading {(file.size - before) / 1e6:,.0f} MB", file.size - before)
        try:
            with _asking(f"{file.name} in {file.repo}"):
                _append(file, partial, progress)
            if partial.stat().st_size <= before:
                raise RunError(Code.DOWNLOAD_FAILED, f"{file.name} ended early.")
        except RunError:
            failures += partial.stat().st_size <= before  # an attempt that got somewhere is free
            if failures == ATTEMPTS:
                raise
            time.sleep(RETRY_SECONDS * failures)


def _append(file: RemoteFile, partial: Path, progress: Progress) -> None:
    headers = {
        **build_hf_headers(token=False if file.anonymous else None),
        "Accept-Encoding": "identity",
    }
    if start := partial.stat().st_size:
        headers["Range"] = f"bytes={start}-"
    url = hf.hf_hub_url(file.repo, file.name, revision=file.revision)
    with hf.get_session().stream("GET", url, headers=headers, follow_redirects=True) as response:
        hf_raise_for_status(response)
        resumed = response.status_code == HTTPStatus.PARTIAL_CONTENT
        with partial.open("ab" if resumed else "wb") as out:
            for block in response.iter_bytes():
                out.write(block)
                progress.advance(len(block))
                if out.tell() > file.size:
                    return


@contextmanager
def _asking(what: str) -> Iterator[None]:
    hf.get_session().timeout = httpx2.Timeout(max(hf.constants.HF_HUB_DOWNLOAD_TIMEOUT, 30))
    try:
        yield
    except HFValidationError:
        raise NotOnHubError(f"{what} is not a valid name on Hugging Face. Correct it.") from None
    except HfHubHTTPError as error:
        status = error.response.status_code
        if status in _REFUSALS:
            raise NotOnHubError(
                f"Hugging Face has no {what} that you may read (HTTP {status}). Check the name and"
                " the revision; a gated or private repository needs HF_TOKEN."
            ) from None
        raise RunError(Code.DOWNLOAD_FAILED, f"{what}: HTTP {status}.") from None
    except (httpx2.HTTPError, OfflineModeIsEnabled) as error:
        raise RunError(Code.DOWNLOAD_FAILED, f"{what}: {type(error).__name__}.") from None
