"""The cores and the memory that the referee may use. In a container, that is not the machine's."""

import math
import os
from contextlib import suppress
from pathlib import Path

import psutil

_CONTAINER = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # without a limit, the file says "max"
        quota, period = map(int, (_CONTAINER / "cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def usable_memory_bytes() -> int:
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        total = min(total, int((_CONTAINER / "memory.max").read_text()))
    return total
