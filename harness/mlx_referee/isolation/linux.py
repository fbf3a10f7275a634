"""The parts of a Linux system that both of its sandboxes expose."""

import os
from pathlib import Path

# Libraries, and the compiler behind mx.compile. Not all of /usr: checkouts live in /usr/src.
_SYSTEM = (
    "/bin /lib /lib32 /lib64 /sbin /usr/bin /usr/include /usr/lib /usr/lib32 /usr/lib64"
    " /usr/libexec /usr/sbin /usr/local/bin /usr/local/include /usr/local/lib /usr/local/lib64"
    " /etc/alternatives /etc/ld.so.cache /sys/devices/system/cpu"
    " /sys/kernel/mm/transparent_hugepage"
)
_NVIDIA = "/usr/local/cuda /usr/local/nvidia /sys/module /sys/bus/pci /sys/devices"


def system_paths() -> list[Path]:
    return _existing(_SYSTEM)


def gpu_devices() -> list[Path]:
    return sorted(path for path in Path("/dev").glob("nvidia*") if path.is_char_device())


def gpu_paths() -> list[Path]:
    """What the CUDA driver and its just-in-time compiler read."""
    return _existing(_NVIDIA) if gpu_devices() else []


def _existing(paths: str) -> list[Path]:
    return [Path(path) for path in paths.split() if os.access(path, os.R_OK)]
