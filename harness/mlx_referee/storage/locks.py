"""Locks that several users share. The kernel releases one however its holder dies."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mlx_referee.progress import Progress

# Not TMPDIR, which differs between users and between runners.
_MACHINE_LOCK = "/tmp/mlx-referee-timing.lock"


@contextmanager
def machine_lock(progress: Progress) -> Iterator[None]:
    """Allow one timed run or transform at a time, whichever user or runner starts it."""
    path = Path(os.environ.get("MLX_REFEREE_LOCK") or _MACHINE_LOCK)
    with suppress(FileExistsError):
        created = os.open(path, os.O_CREAT | os.O_EXCL)
        os.fchmod(created, 0o444)
        os.close(created)
    with holding(path, lambda: progress.stage("Waiting for another timed run on this machine")):
        yield


@contextmanager
def holding(path: Path, before_waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Lock a file read-only. filelock would write, which fails if another user owns it."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            before_waiting()
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
