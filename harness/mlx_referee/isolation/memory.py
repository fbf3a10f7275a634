"""A process's peak memory, as the operating system counts it."""

import ctypes
import re
import sys
from pathlib import Path

_RUSAGE_INFO_V4 = 4


class _Rusage(ctypes.Structure):
    """macOS's rusage_info_v4, of which one field matters here."""

    _fields_ = (
        ("uuid", ctypes.c_uint8 * 16),
        ("before", ctypes.c_uint64 * 28),
        ("lifetime_max_phys_footprint", ctypes.c_uint64),
        ("after", ctypes.c_uint64 * 6),
    )


def peak_bytes(pid: int) -> int:
    """A high-water mark, so a spike between two checks still counts. Zero once the process ends."""
    return _peak_footprint(pid) if sys.platform == "darwin" else _peak_resident(pid)


def _peak_resident(pid: int) -> int:
    try:
        status = Path(f"/proc/{pid}/status").read_bytes()
    except OSError:
        return 0
    found = re.search(rb"^VmHWM:\s+(\d+) kB", status, re.MULTILINE)
    return int(found[1]) * 1024 if found else 0


def _peak_footprint(pid: int) -> int:
    """The footprint includes Metal buffers, which the resident size leaves out."""
    usage = _Rusage()
    failed = ctypes.CDLL(None).proc_pid_rusage(pid, _RUSAGE_INFO_V4, ctypes.byref(usage))
    return 0 if failed else int(usage.lifetime_max_phys_footprint)
