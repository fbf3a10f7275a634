"""Linux namespaces through bubblewrap: an empty world that holds only the mounts."""

import shutil
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from mlx_referee.isolation import linux
from mlx_referee.isolation.sandbox import Mounts, Sandbox

_NOBODY = "65534"


class Bubblewrap(Sandbox):
    name = "bubblewrap"
    remedy = (
        "Install it (`sudo apt-get install bubblewrap`) and allow user namespaces; on Ubuntu 24.04,"
        " `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`."
    )
    helpers = 2

    def system_paths(self) -> list[Path]:
        return linux.system_paths()

    def confine(self, argv: Sequence[str], mounts: Mounts) -> list[str]:
        tool = shutil.which("bwrap")
        if tool is None:
            raise FileNotFoundError("bwrap is not on PATH")
        command = [tool, "--unshare-all", "--unshare-user", "--die-with-parent"]
        command += ["--uid", _NOBODY, "--gid", _NOBODY, "--cap-drop", "ALL", "--hostname", "worker"]
        command += ["--disable-userns"] if _can_disable_userns(tool) else []
        command += ["--proc", "/proc", "--dev", "/dev"]
        # Shared memory is scratch too, so that it counts towards the same cap.
        command += ["--bind", str(mounts.scratch), "/dev/shm"]
        gpu_paths = linux.gpu_paths() if mounts.gpu else []
        for path in [*self.system_paths(), *gpu_paths, *mounts.read_only]:
            command += ["--ro-bind", str(path), str(path)]
        for path in mounts.writable:
            command += ["--bind", str(path), str(path)]
        for path in linux.gpu_devices() if mounts.gpu else []:
            command += ["--dev-bind", str(path), str(path)]
        # / and /dev are memory file systems: left writable, they would be uncapped storage.
        # The CUDA driver fails unless it can name its threads in /proc.
        for folder in ("/", "/dev") if gpu_paths else ("/", "/dev", "/proc"):
            command += ["--remount-ro", folder]
        return [*command, "--chdir", str(mounts.scratch), "--", *argv]


@cache
def _can_disable_userns(tool: str) -> bool:
    return b"--disable-userns" in subprocess.run([tool, "--help"], capture_output=True).stdout
