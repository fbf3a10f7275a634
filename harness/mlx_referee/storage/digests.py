"""Remembers large files' digests, so that a file that cannot have changed is not read again.

The proof is the inode's change time. The kernel sets it on each write, truncation, link or change
of mode, and no process can set it back, as one can the modification time.
"""

import json
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from mlx_referee.storage.cache import area_lock, cache_area, keep_newest
from mlx_referee.storage.files import write_atomically
from mlx_referee.storage.trees import digest_of, file_sha256

REMEMBERED_FROM_BYTES = 1 << 20
_REMEMBERED_FILES = 20_000
_TICK_NS = 10_000_000
"""The longest step of the kernel's clock. Two changes within one may get the same time."""


def known_sha256(path: Path) -> str:
    """Return a file's SHA-256, reading it only if it may have changed since it was last read."""
    path = path.resolve()
    with suppress(OSError, ValueError, TypeError):
        stamp, digest = json.loads(_note(path).read_bytes())
        if stamp == _stamp(path):
            return str(digest)
    stamp = _settled_stamp(path)
    digest = file_sha256(path)
    _remember(path, stamp, digest)
    return digest


def move_known(source: Path, target: Path, digest: str) -> None:
    """Move a file that was just hashed and that nothing can write, and keep its digest known."""
    target.parent.mkdir(parents=True, exist_ok=True)
    _note(source.resolve()).unlink(missing_ok=True)
    try:
        source.replace(target)
    except OSError:  # another file system; a reader of `target` must not see half a file
        Path(shutil.move(source, target.with_name(os.urandom(12).hex()))).replace(target)
    _remember(target.resolve(), _settled_stamp(target), digest)


def forget_oldest() -> None:
    with area_lock("digests"), suppress(FileNotFoundError):  # a note's draft may vanish
        keep_newest("digests", _REMEMBERED_FILES)


def _note(path: Path) -> Path:
    return cache_area("digests") / digest_of(str(path))


def _stamp(path: Path) -> list[int]:
    info = path.stat()
    return [info.st_dev, info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns]


def _settled_stamp(path: Path) -> list[int] | None:
    """Wait until any further change would alter the stamp. Return None if none can be trusted."""
    stamp = _stamp(path)
    size, changed = stamp[2], stamp[4]
    age = time.time_ns() - changed
    # A round time is from a file system such as exFAT, which keeps no true change time.
    if size < REMEMBERED_FROM_BYTES or changed % _TICK_NS == 0 or age < 0:
        return None
    time.sleep(max(2 * _TICK_NS - age, 0) / 1e9)
    return stamp


def _remember(path: Path, stamp: list[int] | None, digest: str) -> None:
    if stamp == _stamp(path):
        write_atomically(_note(path), json.dumps([stamp, digest]).encode())
