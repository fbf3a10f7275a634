"""Which files a sandboxed process opens. The kernel reports it, outside the sandbox's reach."""

import ctypes
import os
import struct
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

_IN_OPEN, _IN_OVERFLOW, _IN_ONESHOT = 0x20, 0x4000, 0x8000_0000
_EVENT = struct.Struct("iIII")


class Watch:
    def __init__(self, descriptor: int | None, names: Mapping[int, list[str]]) -> None:
        self._descriptor, self._names = descriptor, names
        self._opened: set[str] = set()

    def opened(self) -> frozenset[str] | None:
        """Every file opened so far, or None if that is not known."""
        with suppress(BlockingIOError):
            while self._descriptor is not None:
                for watch, mask, _, _ in _EVENT.iter_unpack(os.read(self._descriptor, 1 << 16)):
                    if mask & _IN_OVERFLOW:
                        self._descriptor = None
                    elif mask & _IN_OPEN:
                        self._opened.update(self._names[watch])
        return None if self._descriptor is None else frozenset(self._opened)


@contextmanager
def watching(paths: Mapping[str, Path]) -> Iterator[Watch]:
    """Needs Linux's inotify, and one of its watches for each file."""
    libc = ctypes.CDLL(None)
    descriptor = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if sys.platform == "linux" else -1
    if descriptor < 0:
        yield Watch(None, {})
        return
    try:
        names = defaultdict(list)  # hard links share a watch
        # One shot each, so that a server cannot flood the queue to hide an opening.
        mask = ctypes.c_uint32(_IN_OPEN | _IN_ONESHOT)
        for name, path in paths.items():
            names[libc.inotify_add_watch(descriptor, os.fsencode(path), mask)].append(name)
        yield Watch(None if -1 in names else descriptor, names)
    finally:
        os.close(descriptor)
