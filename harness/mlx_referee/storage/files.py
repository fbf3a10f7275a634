"""Writes that leave the old file or the whole new one, and reads that trust no length."""

import errno
import os
import secrets
import tempfile
from collections.abc import Iterable
from pathlib import Path

from mlx_referee.errors import RefereeError, UsageError

PARTIAL_SUFFIX = ".partial"
_PROBE_BYTES = 1 << 16
"""About the size of a report."""
_SIGN_BYTES = 1000
_BLOCK_BYTES = 1 << 20


def expand_home(path: str) -> Path:
    """Expand a leading ~ as a shell does: that of an unknown user stays as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path's own raises for an unknown user


def tells_of_a_full_disk(printed: str) -> bool:
    """Say whether what a program printed has the system's words for a full disk or quota."""
    return any(os.strerror(number) in printed for number in (errno.ENOSPC, errno.EDQUOT))


def check_writable_file(path: Path, flag: str) -> None:
    """Refuse an unwritable path or a full disk now, not after minutes of work."""
    nearest = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    can_create = nearest.is_dir() and os.access(nearest, os.W_OK)
    if path.is_dir() or not can_create:
        raise UsageError(f"{flag} {path}: cannot be written. Name a file in a writable folder.")
    try:
        with tempfile.TemporaryFile(dir=nearest) as probe:
            probe.write(os.urandom(_PROBE_BYTES))  # zeros would take no room on some disks
            probe.flush()
            os.fsync(probe.fileno())
    except OSError as error:
        raise RefereeError(
            f"{flag} {path}: cannot be written ({error.strerror}). Free some space, or name a"
            " place on another disk."
        ) from None


def new_or_ours(path: Path, sign: str, flag: str) -> Path:
    """Return a default path, unless a file is there that lacks our `sign` near its start."""
    if path.is_file() and sign.encode() not in read_file_up_to(path, _SIGN_BYTES):
        raise UsageError(
            f"{path}: was not written by this command. Move it, or name another file with {flag}."
        )
    return path


def write_atomically(path: Path, content: bytes, mode: int = 0o666) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")

    def open_with_mode(name: str, flags: int) -> int:
        return os.open(name, flags, mode)

    try:
        with open(partial, "xb", opener=open_with_mode) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_up_to(blocks: Iterable[bytes], max_bytes: int) -> bytes:
    content = bytearray()
    for block in blocks:
        content += block
        if len(content) >= max_bytes:
            break
    del content[max_bytes:]
    return bytes(content)


def read_file_up_to(path: Path, max_bytes: int) -> bytes:
    """Read in blocks, because a single read() would reserve the whole limit at once."""
    with path.open("rb") as file:
        blocks = iter(lambda: file.read(_BLOCK_BYTES), b"")
        return read_up_to(blocks, max_bytes)
