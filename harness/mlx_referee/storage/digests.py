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
from typing import NamedTuple

from mlx_referee.storage.cache import area_lock, cache_area, keep_newest
from mlx_referee.storage.files import write_atomically
from mlx_referee.storage.trees import digest_of, file_sha256

REMEMBERED_FROM_BYTES = 1 << 20
_REMEMBERED_FILES = 20_000
_TICK_NS = 10_000_000
"""The longest step of the kernel's clock. Two changes within one may get the same time."""


class _FileState(NamedTuple):
    """What the file system says of a file. Any change to the file alters it."""

    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int


def known_sha256(path: Path) -> str:
    """Return a file's SHA-256, reading it only if it may have changed since it was last read."""
    if path.stat().st_size < REMEMBERED_FROM_BYTES:  # looking for a note would take longer
        return file_sha256(path)
    path = path.resolve()
    with suppress(OSError, ValueError, TypeError):
        fields, digest = json.loads(_note(path).read_bytes())
        if _FileState(*fields) == _state(path):
            return str(digest)
    state = _settled_state(path)
    digest = file_sha256(path)
    _remember(path, state, digest)
    return digest


def move_known(source: Path, target: Path, digest: str) -> None:
    """Move a file that was just hashed and that nothing can write, and keep its digest known."""
    target.parent.mkdir(parents=True, exist_ok=True)
    _note(source.resolve()).unlink(missing_ok=True)
    try:
        source.replace(target)
    except OSError:  # another file system; a reader of `target` must not see half a file
        beside_target = target.with_name(os.urandom(12).hex())
        shutil.move(source, beside_target)
        beside_target.replace(target)
    _remember(target.resolve(), _settled_state(target), digest)


def forget_oldest() -> None:
    with area_lock("digests"), suppress(FileNotFoundError):  # a note's draft may vanish
        keep_newest("digests", _REMEMBERED_FILES)


def _note(path: Path) -> Path:
    """Return the file in which a path's state and digest are remembered."""
    return cache_area("digests") / digest_of(str(path))


def _state(path: Path) -> _FileState:
    info = path.stat()
    return _FileState(
        device=info.st_dev,
        inode=info.st_ino,
        size=info.st_size,
        modified_ns=info.st_mtime_ns,
        changed_ns=info.st_ctime_ns,
    )


def _settled_state(path: Path) -> _FileState | None:
    """Wait until any further change would alter the state. Return None if none can be trusted."""
    state = _state(path)
    age_ns = time.time_ns() - state.changed_ns
    # A round time is from a file system such as exFAT, which keeps no true change time.
    is_round = state.changed_ns % _TICK_NS == 0
    if state.size < REMEMBERED_FROM_BYTES or is_round or age_ns < 0:
        return None
    wait_ns = max(2 * _TICK_NS - age_ns, 0)
    time.sleep(wait_ns / 1e9)
    return state


def _remember(path: Path, state: _FileState | None, digest: str) -> None:
    """Note a digest, unless the file has changed since it had this state."""
    if state == _state(path):
        write_atomically(_note(path), json.dumps([state, digest]).encode())
