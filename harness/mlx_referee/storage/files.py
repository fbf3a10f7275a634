"""Writes that leave the old file or the whole new one, and reads that trust no length."""

import os
import secrets
from collections.abc import Iterable
from pathlib import Path

from mlx_referee.errors import UsageError

PARTIAL_SUFFIX = ".partial"


def check_writable_file(path: Path, flag: str) -> None:
    """Refuse an unwritable path now, not after minutes of work."""
    nearest = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UsageError(f"{flag} {path}: cannot be written. Name a file in a writable folder.")


def write_atomically(path: Path, content: bytes, mode: int = 0o666) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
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
        return read_up_to(iter(lambda: file.read(1 << 20), b""), max_bytes)
