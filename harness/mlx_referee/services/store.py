"""Where private bundles live: a folder, or an S3 bucket such as Cloudflare R2's."""

import hashlib
import logging
import os
from pathlib import Path
from typing import Protocol

from mlx_referee.errors import Code, RunError, UsageError
from mlx_referee.formats.private import stored_name
from mlx_referee.formats.types import Document
from mlx_referee.storage.files import expand_home, read_file_up_to, write_atomically

_log = logging.getLogger(__name__)


class Store(Protocol):
    """Each method raises RunError with a detail that names no secret and no address."""

    def reach(self) -> None:
        """Check that the store is there and lets us in."""

    def get(self, name: str, max_bytes: int) -> bytes:
        """Read at most `max_bytes` of the object."""

    def put(self, name: str, content: bytes) -> None: ...


class FolderStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def reach(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def get(self, name: str, max_bytes: int) -> bytes:
        try:
            return read_file_up_to(self.folder / name, max_bytes)
        except OSError as error:
            detail = f"The private folder cannot give {name}: {error.strerror}."
            raise RunError(Code.PRIVATE_UNAVAILABLE, detail) from None

    def put(self, name: str, content: bytes) -> None:
        _log.debug("Writing an object to the private folder.")
        write_atomically(self.folder / name, content, mode=0o600)


def is_url(location: str) -> bool:
    return "://" in location


def open_store(location: str) -> Store:
    if not location.strip():
        raise UsageError("The private location is empty. Name a folder, or s3://bucket/prefix.")
    if not is_url(location):
        return FolderStore(expand_home(location))
    from mlx_referee.services.s3 import S3Store  # boto3 is slow to import

    return S3Store(location)


def workflow_advice(location: str) -> str | None:
    """Say how to point the workflows at a bucket that they would not find by themselves."""
    if not is_url(location):
        return None
    from mlx_referee.services.s3 import workflow_location

    needed = workflow_location(location, os.environ)
    if needed is None:
        return None
    return f"On GitHub, set the variable REFEREE_PRIVATE to {needed}, or no workflow will find it."


def fetch_pinned(store: Store, kind: type[Document], sha256: str) -> bytes:
    """Fetch exactly the pinned bytes. There is no fall-back: anything else ends the run."""
    content = store.get(stored_name(kind, sha256), max_bytes=kind.MAX_BYTES + 1)
    _log.debug("Read a %s from the private store.", kind.SCHEMA)
    if hashlib.sha256(content).hexdigest() != sha256:
        raise RunError(
            Code.PRIVATE_UNAVAILABLE,
            "The stored object is not the one that the challenge pins: it is cut off or swapped.",
        )
    return content
