"""Gives each of a worker's two busiest threads one of its two cores. Any others still have both.

Left alone, Linux runs them where it likes, and keeps to its choice for a while. Equal sides then
differ for a whole session.
"""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mlx_referee.isolation.tree import ProcessTree

_LEAST_LASTING_SHARE = 0.95
"""A new thread gets the cores of the one that starts it. So unless a side does this much of its
work on threads that last, holding some could slow it."""


def two_busiest_threads(tree: "ProcessTree", work: Callable[[], object]) -> list[int]:
    """Have it work. Return its busiest thread and the next, or none if its threads come and go."""
    total_before = tree.cpu_seconds()
    before = tree.thread_seconds()
    work()
    total = tree.cpu_seconds() - total_before  # this has the threads that have ended too
    used = {thread: now - before.get(thread, 0) for thread, now in tree.thread_seconds().items()}
    if sum(used.values()) < _LEAST_LASTING_SHARE * total:
        return []
    return sorted(used, key=used.__getitem__, reverse=True)[:2]


def hold_apart(threads_by_side: Sequence[Sequence[int]], cores: Sequence[int]) -> None:
    """Hold every side's threads in the same way, or else none. With no `cores`, they have all."""
    if sys.platform == "linux":
        cores = cores or sorted(os.sched_getaffinity(0))
        if len(cores) == 2 and all(threads_by_side):
            for threads in threads_by_side:
                for thread, core in zip(threads, reversed(cores), strict=False):
                    with suppress(OSError):  # it has ended
                        os.sched_setaffinity(thread, [core])
