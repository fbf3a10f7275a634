"""One timed run or transform at a time on a machine, whichever user or runner starts it."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mlx_referee.progress import Progress

# Not TMPDIR, which differs between users and between runners.
_DEFAULT = "/tmp/mlx-referee-timing.lock"


@contextmanager
def machine_lock(progress: Progress) -> Iterator[None]:
    """The kernel releases it however its holder dies."""
    path = os.environ.get("MLX_REFEREE_LOCK") or _DEFAULT
    with suppress(FileExistsError):
        created = os.open(path, os.O_CREAT | os.O_EXCL)
        os.fchmod(created, 0o444)
        os.close(created)
    # Read-only: filelock would open it for writing, which fails when another user owns it.
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            progress.stage("Waiting for another timed run on this machine")
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
