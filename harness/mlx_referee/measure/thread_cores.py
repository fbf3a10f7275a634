"""Gives each of a worker's two busy threads one of its two cores.

Left alone, Linux sometimes runs both on one core, and keeps to its choice for a while. That made
equal sides differ more than all other noise did.
"""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mlx_referee.isolation.tree import ProcessTree

_LEAST_SHARE = 0.95
"""If its two busiest threads do less of its work, a side may gain from moving between cores."""


def two_busy_threads(tree: "ProcessTree", work: Callable[[], object]) -> list[int]:
    """Have it work. Return its busiest thread and the next, or none if others had a real part."""
    total_before = tree.cpu_seconds()
    before = tree.thread_seconds()
    work()
    total = tree.cpu_seconds() - total_before  # this has the threads that have ended too
    used = {thread: now - before.get(thread, 0) for thread, now in tree.thread_seconds().items()}
    busiest = sorted(used, key=used.__getitem__, reverse=True)[:2]
    return busiest if sum(used[thread] for thread in busiest) >= _LEAST_SHARE * total else []


def hold_apart(threads_by_side: Sequence[Sequence[int]], cores: Sequence[int]) -> None:
    """Hold every side's threads in the same way, or else none. With no `cores`, they have all."""
    if sys.platform == "linux":
        cores = cores or sorted(os.sched_getaffinity(0))
        if len(cores) == 2 and all(threads_by_side):
            for threads in threads_by_side:
                for thread, core in zip(threads, reversed(cores), strict=False):
                    with suppress(OSError):  # it has ended
                        os.sched_setaffinity(thread, [core])
