"""Landlock with seccomp: needs no root and no namespaces, but leaves gaps."""

import json
from collections.abc import Sequence
from pathlib import Path

from mlx_referee.isolation import linux
from mlx_referee.isolation.interpreter import module_command
from mlx_referee.isolation.sandbox import Mounts, Sandbox

_KERNEL_FILES = ("/proc/cpuinfo", "/proc/meminfo", "/dev/urandom", "/dev/zero")
# Not all of /proc, which would show other processes' environments.
_DRIVER_FILES = tuple(
    Path("/proc", name) for name in ("self", "devices", "driver/nvidia", "sys/vm/mmap_min_addr")
)


class Landlock(Sandbox):
    name = "landlock"
    remedy = "It needs Linux 5.13 or later with Landlock enabled, and the nono-py package."
    # Signals are confined only from Linux 6.12 on.
    known_gaps = frozenset({"unix_socket", "chmod_outside", "signal"})
    serves = False

    def system_paths(self) -> list[Path]:
        return [*linux.system_paths(), *map(Path, _KERNEL_FILES)]

    def confine(self, argv: Sequence[str], mounts: Mounts) -> list[str]:
        read = [*self.system_paths(), *mounts.read_only]
        write = [*mounts.writable, Path("/dev/null")]
        if mounts.gpu and linux.gpu_devices():
            read += [*linux.gpu_paths(), *(path for path in _DRIVER_FILES if path.exists())]
            write += [*linux.gpu_devices(), Path("/proc/self/task")]  # the driver names its threads
        rules = json.dumps({"read": list(map(str, read)), "write": list(map(str, write))})
        return module_command("mlx_referee.isolation.landlock_entry", rules, *argv)
