"""Linux's two sandboxes, and the parts of the system that both expose."""

import json
import os
import shutil
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from mlx_referee.isolation.interpreter import module_command
from mlx_referee.isolation.sandbox import Mounts, Sandbox

_NOBODY = "65534"
_KERNEL_FILES = tuple(
    Path(name) for name in ("/proc/cpuinfo", "/proc/meminfo", "/dev/urandom", "/dev/zero")
)
# Not all of /proc, which would show other processes' environments.
_DRIVER_FILES = tuple(
    Path("/proc", name) for name in ("self", "devices", "driver/nvidia", "sys/vm/mmap_min_addr")
)
# Libraries, and the compiler behind mx.compile. Not all of /usr: checkouts live in /usr/src.
_SYSTEM = (
    "/bin /lib /lib32 /lib64 /sbin /usr/bin /usr/include /usr/lib /usr/lib32 /usr/lib64"
    " /usr/libexec /usr/sbin /usr/local/bin /usr/local/include /usr/local/lib /usr/local/lib64"
    " /etc/alternatives /etc/ld.so.cache /sys/devices/system/cpu"
    " /sys/kernel/mm/transparent_hugepage"
)
_NVIDIA = "/usr/local/cuda /usr/local/nvidia /sys/module /sys/bus/pci /sys/devices"


class Bubblewrap(Sandbox):
    """Confines with namespaces, in an empty file system that holds only the mounts."""

    name = "bubblewrap"
    remedy = (
        "Install it (`sudo apt-get install bubblewrap`) and allow user namespaces; on Ubuntu 24.04,"
        " `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`."
    )
    helpers = 2

    def system_paths(self) -> list[Path]:
        return _existing(_SYSTEM)

    def confine(self, argv: Sequence[str], mounts: Mounts) -> list[str]:
        tool = shutil.which("bwrap")
        if tool is None:
            raise FileNotFoundError("bwrap is not on PATH")
        command = [tool, "--unshare-all", "--unshare-user", "--die-with-parent"]
        command += ["--uid", _NOBODY, "--gid", _NOBODY, "--cap-drop", "ALL", "--hostname", "worker"]
        if _can_disable_userns(tool):
            command.append("--disable-userns")
        command += ["--proc", "/proc", "--dev", "/dev"]
        # Shared memory is scratch too, so that it counts towards the same cap.
        command += ["--bind", str(mounts.scratch), "/dev/shm"]
        driver = gpu_paths() if mounts.gpu else []
        for path in [*self.system_paths(), *driver, *mounts.read_only]:
            command += ["--ro-bind", str(path), str(path)]
        for path in mounts.writable:
            command += ["--bind", str(path), str(path)]
        if mounts.gpu:
            for path in gpu_devices():
                command += ["--dev-bind", str(path), str(path)]
        # / and /dev are memory file systems: left writable, they would be uncapped storage.
        command += ["--remount-ro", "/", "--remount-ro", "/dev"]
        if not driver:  # the CUDA driver fails unless it can name its threads in /proc
            command += ["--remount-ro", "/proc"]
        # CUDA files what it compiles under the working folder's name, so that must never vary.
        working_folder = "/dev/shm" if driver else str(mounts.scratch)
        return [*command, "--chdir", working_folder, "--", *argv]


@cache
def _can_disable_userns(tool: str) -> bool:
    usage = subprocess.run([tool, "--help"], capture_output=True).stdout
    return b"--disable-userns" in usage


class Landlock(Sandbox):
    """Confines with Landlock and seccomp. It needs no root and no namespaces, but leaves gaps."""

    name = "landlock"
    remedy = "It needs Linux 5.13 or later with Landlock enabled, and the nono-py package."
    # Signals are confined only from Linux 6.12 on.
    known_gaps = frozenset({"unix_socket", "chmod_outside", "signal"})
    serves = False

    def system_paths(self) -> list[Path]:
        return [*_existing(_SYSTEM), *_KERNEL_FILES]

    def confine(self, argv: Sequence[str], mounts: Mounts) -> list[str]:
        read = [*self.system_paths(), *mounts.read_only]
        write = [*mounts.writable, Path("/dev/null")]
        if mounts.gpu and gpu_devices():
            read += gpu_paths()
            read += [path for path in _DRIVER_FILES if path.exists()]
            write += gpu_devices()
            write.append(Path("/proc/self/task"))  # the driver names its threads
        rules = json.dumps({"read": read, "write": write}, default=str)
        return module_command("mlx_referee.isolation.landlock_entry", rules, *argv)


def gpu_devices() -> list[Path]:
    return sorted(path for path in Path("/dev").glob("nvidia*") if path.is_char_device())


def gpu_paths() -> list[Path]:
    """List what the CUDA driver and its just-in-time compiler read."""
    return _existing(_NVIDIA) if gpu_devices() else []


def _existing(paths: str) -> list[Path]:
    return [Path(path) for path in paths.split() if os.access(path, os.R_OK)]
