"""The processes of a tree, as far as the last look found them, and what they hold."""

import ctypes
import os
import re
import signal
import stat
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Set
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import NamedTuple

import psutil

_SETTLE_SECONDS = 0.002
_AT_REST = (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
_MOST_CHILDREN = 8192  # twice the highest limits.processes
_RUSAGE_INFO_V4 = 4

ProcessKey = tuple[int, int]
"""A process's id, and its inode in /proc, which a reused id does not keep.

It is a plain tuple because every look makes one for each process on the machine.
"""


@dataclass(frozen=True)
class Unlinked:
    """Bytes in open files that have no name, which neither a listing nor a resident size shows."""

    in_memory: int = 0
    on_disk: int = 0
    hidden: bool = False
    """Whether a process keeps the referee from looking."""


class _UnlinkedFile(NamedTuple):
    size: int
    in_memory: bool


class Members:
    def __init__(self, root: int, older: Set[ProcessKey]) -> None:
        """`older` is what `running_processes` gave before the root began. None of it can join."""
        self._root = psutil.Process(root)
        self._older = older
        self._known: list[psutil.Process] = []
        self._newest: bytes | None = None
        self._hiding: set[psutil.Process] = set()
        self._cpu: dict[psutil.Process, float] = {}

    def __len__(self) -> int:
        return len(self._known)

    @property
    def may_have_grown(self) -> bool:
        """Whether any process at all has started since the last look. Only Linux says."""
        return self._newest is None or self._newest != _newest_process()

    def look(self) -> None:
        """Find the root's descendants anew. The other methods act on what this last found."""
        self._newest = _newest_process()
        if sys.platform == "darwin":
            self._known = descendants(self._root, _child_ids_on_macos)
            return
        # psutil's own walk would ask about every process on the machine.
        children: defaultdict[int, list[int]] = defaultdict(list)
        for pid, _ in running_processes() - self._older:
            with suppress(psutil.Error):
                parent = psutil.Process(pid).ppid()
                children[parent].append(pid)
        self._known = descendants(self._root, lambda parent: children[parent])

    def signal(self, number: int) -> None:
        for member in self._known:
            with suppress(psutil.Error):
                member.send_signal(number)  # psutil checks that the id has not been reused

    def stop(self) -> None:
        """Stop all, then wait a moment: a thread's time is counted as it leaves the core."""
        self.signal(signal.SIGSTOP)
        deadline = monotonic() + _SETTLE_SECONDS
        for member in self._known:
            with suppress(psutil.Error):
                while member.status() not in _AT_REST and monotonic() < deadline:
                    os.sched_yield()

    def peak_bytes(self, cap: float) -> int:
        """Sum the peaks. Discount pages that forks share only over the cap, as that is slow."""
        peaks = [peak_bytes(member.pid) for member in self._known]
        total = sum(peaks)
        if sys.platform != "linux" or total <= cap:
            return total
        shares = 0
        for member, peak in zip(self._known, peaks, strict=True):
            try:
                shares += member.memory_full_info().pss
            except psutil.Error:
                shares += peak
        return max(*peaks, shares)

    def threads(self) -> int:
        total = 0
        for member in self._known:
            with suppress(psutil.Error):
                total += member.num_threads()
        return total

    def cpu_seconds(self) -> float:
        """Sum processor time, never falling. An ended child counts again in its parent's."""
        for member in self._known:
            with suppress(psutil.Error, OSError):
                times = member.cpu_times()
                own = times.user + times.system
                if psutil.LINUX:  # there, those two come in steps of 10 ms
                    own = time.clock_gettime(_cpu_clock_id(member.pid))
                total = own + times.children_user + times.children_system
                self._cpu[member] = max(total, self._cpu.get(member, 0))
        return sum(self._cpu.values())

    def disk_bytes_read(self) -> int | None:
        """Count what came from a disk and not from the page cache."""
        if sys.platform == "darwin":
            return sum(int(_rusage(member.pid).diskio_bytesread) for member in self._known)
        total = 0
        for member in self._known:
            with suppress(psutil.Error, ValueError):
                total += member.io_counters().read_bytes
        return total

    def unlinked(self, helpers: int) -> Unlinked:
        """Sum the open files that have no name. The first `helpers` members are the sandbox's."""
        files: dict[tuple[int, int], _UnlinkedFile] = {}
        hiding_before = self._hiding
        self._hiding = set()
        for member in self._known[helpers:]:
            try:
                links = list(Path(f"/proc/{member.pid}/fd").iterdir())
            except PermissionError:
                if peak_bytes(member.pid):
                    self._hiding.add(member)
            except OSError:
                continue
            else:
                files |= _unlinked_files(links)
        return Unlinked(
            in_memory=sum(file.size for file in files.values() if file.in_memory),
            on_disk=sum(file.size for file in files.values() if not file.in_memory),
            # Any process is unreadable for a moment as it starts or ends, so it takes two looks.
            hidden=bool(hiding_before & self._hiding),
        )


def _unlinked_files(links: list[Path]) -> dict[tuple[int, int], _UnlinkedFile]:
    """Find the files with no name among a process's descriptors, by device and inode."""
    files = {}
    for link in links:
        with suppress(OSError):
            info = link.stat()
            if stat.S_ISREG(info.st_mode) and info.st_nlink == 0:
                in_memory = str(link.readlink()).startswith("/memfd:")
                files[info.st_dev, info.st_ino] = _UnlinkedFile(info.st_blocks * 512, in_memory)
    return files


def _cpu_clock_id(pid: int) -> int:
    """Compute what Linux's clock_getcpuclockid returns, since Python lacks that function."""
    return (~pid << 3) | 2


def running_processes() -> set[ProcessKey]:
    """List every process on the machine. On any system but Linux, list none."""
    if not psutil.LINUX:
        return set()
    with os.scandir("/proc") as entries:
        return {(int(entry.name), entry.inode()) for entry in entries if entry.name.isdigit()}


def _newest_process() -> bytes | None:
    """Return the id that Linux gave out last."""
    try:
        return Path("/proc/loadavg").read_bytes().split()[-1]
    except OSError:
        return None


def descendants(
    root: psutil.Process, child_ids: Callable[[int], list[int]]
) -> list[psutil.Process]:
    """List a process's descendants, parents first, asking only about those."""
    found = [root]
    seen = {root.pid}
    for parent in found:  # it grows on the way
        for pid in set(child_ids(parent.pid)) - seen:
            seen.add(pid)
            with suppress(psutil.Error):
                found.append(psutil.Process(pid))
    return found[1:] if root.is_running() else []


def _child_ids_on_macos(pid: int) -> list[int]:
    ids = (ctypes.c_int * _MOST_CHILDREN)()
    count = ctypes.CDLL(None).proc_listchildpids(pid, ids, ctypes.sizeof(ids))
    return [child for child in ids[: max(count, 0)] if child]


class _Rusage(ctypes.Structure):
    """macOS's rusage_info_v4, of which two fields matter here."""

    _fields_ = (
        ("uuid", ctypes.c_uint8 * 16),
        ("before", ctypes.c_uint64 * 16),
        ("diskio_bytesread", ctypes.c_uint64),
        ("between", ctypes.c_uint64 * 11),
        ("lifetime_max_phys_footprint", ctypes.c_uint64),
        ("after", ctypes.c_uint64 * 6),
    )


def peak_bytes(pid: int) -> int:
    """Read the high-water mark, so a spike between checks counts. It is 0 after the end."""
    if sys.platform == "darwin":
        return _peak_footprint(pid)
    return _peak_resident(pid)


def _peak_resident(pid: int) -> int:
    try:
        status = Path(f"/proc/{pid}/status").read_bytes()
    except OSError:
        return 0
    found = re.search(rb"^VmHWM:\s+(\d+) kB", status, re.MULTILINE)
    return int(found[1]) * 1024 if found else 0


def _peak_footprint(pid: int) -> int:
    """Read macOS's footprint, with the Metal buffers that the resident size leaves out."""
    return int(_rusage(pid).lifetime_max_phys_footprint)


def _rusage(pid: int) -> _Rusage:
    """Ask macOS about a process. For one that is gone, every figure stays 0."""
    usage = _Rusage()
    ctypes.CDLL(None).proc_pid_rusage(pid, _RUSAGE_INFO_V4, ctypes.byref(usage))
    return usage
