"""The processes of a tree, as far as the last look found them, and what they hold."""

import ctypes
import math
import os
import re
import signal
import stat
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence, Set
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
_RESET_PEAK = "5"
"""What to write to /proc/PID/clear_refs, so that Linux forgets the peak resident size."""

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
        self._outsiders = set(older)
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
        running = running_processes()
        newer = dict(running - self._outsiders)
        for pid in newer:
            with suppress(psutil.Error):
                parent = psutil.Process(pid).ppid()
                children[parent].append(pid)
        self._known = descendants(self._root, lambda parent: children[parent])
        # An outsider's child can never join. Without this, each look asks about every other worker.
        self._outsiders &= running
        for outsider, _ in list(self._outsiders):
            others = [pid for pid in children[outsider] if pid != self._root.pid]
            self._outsiders.update((pid, newer[pid]) for pid in others)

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
        if sys.platform == "darwin":
            return _peak_footprint([_rusage(member.pid) for member in self._known], cap)
        peaks = [_peak_resident(member.pid) for member in self._known]
        total = sum(peaks)
        if total <= cap:
            return total
        shares = 0
        for member, peak in zip(self._known, peaks, strict=True):
            try:
                shares += member.memory_full_info().pss
            except psutil.Error:
                shares += peak
        return max(*peaks, shares)

    def restart_peaks(self) -> None:
        """Have each peak start again from the present size. Raises OSError if Linux refuses."""
        for member in self._known:
            if sys.platform == "darwin":
                _libc().proc_reset_footprint_interval(member.pid)
            else:
                Path(f"/proc/{member.pid}/clear_refs").write_text(_RESET_PEAK)

    def threads(self) -> int:
        total = 0
        for member in self._known:
            with suppress(psutil.Error):
                total += member.num_threads()
        return total

    def thread_seconds(self) -> dict[int, float]:
        """Only Linux says. psutil's figures come in steps of 10 ms, so this reads them itself."""
        seconds = {}
        for member in self._known:
            with suppress(OSError):
                for path in Path(f"/proc/{member.pid}/task").glob("*/schedstat"):
                    seconds[int(path.parent.name)] = int(path.read_bytes().split()[0]) / 1e9
        return seconds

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
    count = _libc().proc_listchildpids(pid, ids, ctypes.sizeof(ids))
    return [child for child in ids[: max(count, 0)] if child]


class _Rusage(ctypes.Structure):
    """macOS's rusage_info_v4. The arrays stand for fields that do not matter here."""

    _fields_ = (
        ("uuid", ctypes.c_uint8 * 16),
        ("times_and_wakeups", ctypes.c_uint64 * 5),
        ("wired_size", ctypes.c_uint64),
        ("sizes_and_children", ctypes.c_uint64 * 10),
        ("diskio_bytesread", ctypes.c_uint64),
        ("writes_and_times", ctypes.c_uint64 * 11),
        ("lifetime_max_phys_footprint", ctypes.c_uint64),
        ("cycles_and_energy", ctypes.c_uint64 * 4),
        ("interval_max_phys_footprint", ctypes.c_uint64),
        ("runnable_time", ctypes.c_uint64),
    )


def peak_bytes(pid: int) -> int:
    """Read the high-water mark, so a spike between checks counts. It is 0 after the end."""
    if sys.platform == "darwin":
        return _peak_footprint([_rusage(pid)], cap=math.inf)
    return _peak_resident(pid)


def _peak_resident(pid: int) -> int:
    try:
        status = Path(f"/proc/{pid}/status").read_bytes()
    except OSError:
        return 0
    found = re.search(rb"^VmHWM:\s+(\d+) kB", status, re.MULTILINE)
    return int(found[1]) * 1024 if found else 0


def _peak_footprint(usages: Sequence[_Rusage], cap: float) -> int:
    """Sum macOS's footprints, which have the Metal buffers that the resident size leaves out."""
    # A footprint has no pages of files, not even locked ones, which no cold start can evict.
    locked = sum(int(usage.wired_size) for usage in usages)
    ever = sum(int(usage.lifetime_max_phys_footprint) for usage in usages)
    if ever > cap:  # a process can restart its own interval, and so hide a spike from that one
        return ever + locked
    return sum(int(usage.interval_max_phys_footprint) for usage in usages) + locked


def _rusage(pid: int) -> _Rusage:
    """Ask macOS about a process. For one that is gone, every figure stays 0."""
    usage = _Rusage()
    _libc().proc_pid_rusage(pid, _RUSAGE_INFO_V4, ctypes.byref(usage))
    return usage


def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
