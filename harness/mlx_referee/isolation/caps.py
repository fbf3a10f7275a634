"""The caps on a process tree, and the cores and memory that this machine has to give."""

import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from mlx_referee.errors import Code, RunError
from mlx_referee.storage.trees import disk_use

THREADS_PER_PROCESS = 64
_CONTAINER = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Caps:
    """`disk_bytes` has one cap for each writable folder."""

    memory_bytes: float
    processes: int
    output_bytes: float
    disk_bytes: Mapping[Path, float]
    cores: tuple[int, ...] = ()
    """The only cores that the tree may run on. If it is empty, the tree may run on any."""

    @property
    def threads(self) -> int:
        return max(self.processes * THREADS_PER_PROCESS, 1024)


@dataclass(frozen=True)
class Usage:
    peak_memory_bytes: int
    processes: int
    threads: int
    unlinked_disk_bytes: float


def enforce_caps(usage: Usage, limits: Caps) -> None:
    if usage.processes > limits.processes:
        raise RunError(Code.PROCESS_LIMIT, f"The limit is {limits.processes} processes.")
    if usage.threads > limits.threads:
        raise RunError(Code.PROCESS_LIMIT, f"The limit is {limits.threads} threads.")
    if usage.peak_memory_bytes > limits.memory_bytes:
        raise RunError(Code.MEMORY_LIMIT, f"The limit is {limits.memory_bytes / 1e9:g} GB.")
    _enforce_disk_caps(usage, limits)


def _enforce_disk_caps(usage: Usage, limits: Caps) -> None:
    """A deleted file is in no folder, so it counts against the room that is left in all of them."""
    room = -usage.unlinked_disk_bytes
    for folder, allowed in limits.disk_bytes.items():
        used = disk_use(folder)
        if used > allowed:
            raise RunError(Code.DISK_LIMIT, f"The limit is {allowed / 1e9:g} GB.")
        room += allowed - used
    if room < 0:
        raise RunError(
            Code.DISK_LIMIT, "Deleted files that are open count too, and may not be hidden."
        )


def usable_cores() -> int:
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # without a limit, the file says "max"
        quota, period = (_CONTAINER / "cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def reserved_cores(count: int) -> tuple[int, ...]:
    """Choose cores for the workers, or none if that would be all. macOS cannot pin a process."""
    if sys.platform != "linux":
        return ()
    cores = sorted(os.sched_getaffinity(0))
    return tuple(cores[-count:]) if 0 < count < len(cores) else ()


def spare_cores(reserved: Sequence[int]) -> list[tuple[int, ...]]:
    """Cut the other cores into sets of the same size as the reserved one."""
    if sys.platform != "linux" or not reserved:
        return []
    size = len(reserved)
    others = sorted(os.sched_getaffinity(0).difference(reserved))
    spare = min(len(others), usable_cores() - size)  # a container's quota may allow fewer
    return [tuple(others[index * size : (index + 1) * size]) for index in range(spare // size)]


@contextmanager
def keeping_off(cores: Sequence[int]) -> Iterator[None]:
    """Run this thread on the other cores."""
    if sys.platform == "linux" and cores:
        before = os.sched_getaffinity(0)
        os.sched_setaffinity(0, before.difference(cores) or before)
        try:
            yield
        finally:
            os.sched_setaffinity(0, before)
    else:
        yield


def usable_memory_bytes() -> int:
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        total = min(total, int((_CONTAINER / "memory.max").read_text()))
    return total
