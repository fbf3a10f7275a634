"""A control group (version 2) of a tree's own, where the machine delegates one.

Its freezer holds every member, however new, and no signal or timer can undo that.
"""

import os
import re
import secrets
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic

import psutil

from mlx_referee.errors import UsageError

_SETTING = "MLX_REFEREE_CGROUP"
_NAME = re.compile(r"mlx-referee-(?P<referee_pid>[0-9]+)-[0-9a-f]{8}")


class Cgroup:
    """The tree's supervisor moves the command into `path`, and removes it at the end."""

    def __init__(self, path: Path, tasks: int) -> None:
        self.path = path
        with suppress(OSError):  # where this controller is on, a fork bomb stops between two checks
            (path / "pids.max").write_text(str(tasks))
        self._switch = os.open(path / "cgroup.freeze", os.O_WRONLY)
        self._events = os.open(path / "cgroup.events", os.O_RDONLY)
        self._usage = os.open(path / "cpu.stat", os.O_RDONLY)

    def freeze(self, deadline: float) -> bool:
        """Freeze, and return whether all came to rest in time. One waiting for a disk is slow."""
        os.write(self._switch, b"1")
        while b"frozen 1" not in os.pread(self._events, 256, 0):
            if monotonic() > deadline:
                return False
            os.sched_yield()  # a notification would come up to 10 ms late
        return True

    def thaw(self) -> None:
        os.write(self._switch, b"0")

    def pin(self, cores: Sequence[int]) -> None:
        """Hold every thread to these cores. The group must be frozen, or one could be missed."""
        if sys.platform == "linux":
            for thread in (self.path / "cgroup.threads").read_text().split():
                with suppress(OSError):  # it was ending, or is the kernel's own
                    os.sched_setaffinity(int(thread), cores)

    def cpu_seconds(self) -> float:
        """Sum the time of every process that was ever a member."""
        words = os.pread(self._usage, 256, 0).split()  # the file begins "usage_usec NUMBER"
        return int(words[1]) / 1e6

    def close(self) -> None:
        for descriptor in (self._switch, self._events, self._usage):
            os.close(descriptor)
        with suppress(OSError):
            self.path.rmdir()


def new_cgroup(tasks: int) -> Cgroup | None:
    """Make a child of the referee's own group, so that the referee's limits still hold."""
    parent = _delegated_group()
    if parent is None:
        return None
    _remove_abandoned(parent)
    path = parent / f"mlx-referee-{os.getpid()}-{secrets.token_hex(4)}"
    try:
        path.mkdir()
        return Cgroup(path, tasks)
    except OSError:  # read-only, too deep, or a kernel before 5.2
        with suppress(OSError):
            path.rmdir()
        return None


def _delegated_group() -> Path | None:
    """Find the referee's own group, if the referee may move processes within it."""
    setting = os.environ.get(_SETTING, "").strip().lower() or "auto"
    if setting not in ("auto", "off"):
        raise UsageError(f"{_SETTING} must be auto or off.")
    if setting == "off" or not psutil.LINUX:
        return None
    with suppress(OSError):
        own = re.search(r"(?m)^0::/(.*)$", Path("/proc/self/cgroup").read_text())
        if own is None:
            return None
        for mount in ("/sys/fs/cgroup", "/sys/fs/cgroup/unified"):
            group = Path(mount, own[1])
            members = group / "cgroup.procs"
            if os.access(members, os.W_OK) and str(os.getpid()) in members.read_text().split():
                return group
    return None


def _remove_abandoned(parent: Path) -> None:
    """Remove dead referees' groups. The kernel spares any that still has a member."""
    for path in parent.iterdir():
        found = _NAME.fullmatch(path.name)
        if found and not psutil.pid_exists(int(found["referee_pid"])):
            with suppress(OSError):
                path.rmdir()
