"""Takes files out of the operating system's page cache, so that they are next read from disk."""

import ctypes
import mmap
import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

# The flags of msync on macOS.
_MS_INVALIDATE = 0x2
_MS_SYNC = 0x10


def make_cold(path: Path) -> None:
    """Evict a file or a folder's files, without root.

    Pages that are mapped on Linux, or locked on macOS, stay. Those count as the worker's memory.
    """
    if path.is_file():
        _make_file_cold(str(path), parent=None)
        return
    for _, _, names, parent in os.fwalk(path):
        for name in names:
            _make_file_cold(name, parent)


def _make_file_cold(name: str, parent: int | None) -> None:
    with suppress(OSError):  # a worker may own this folder, so no link is followed
        descriptor = os.open(name, os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
        try:
            info = os.fstat(descriptor)
            if stat.S_ISREG(info.st_mode) and info.st_size > 0:
                _evict(descriptor)
        finally:
            os.close(descriptor)


def _evict(descriptor: int) -> None:
    if sys.platform == "linux":
        os.fdatasync(descriptor)  # a page that is not yet written cannot be dropped
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        return
    # macOS has no fadvise, but drops the pages of a mapping that is invalidated.
    import numpy as np

    with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as mapping:
        address = ctypes.c_void_p(np.frombuffer(mapping, np.uint8).ctypes.data)
        length = ctypes.c_size_t(len(mapping))
        libc = ctypes.CDLL(None)
        libc.msync(address, length, _MS_INVALIDATE | _MS_SYNC)
