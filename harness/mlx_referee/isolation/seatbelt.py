"""macOS's Seatbelt, denying by default. Paths are parameters, so none can alter the profile."""

import math
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from mlx_referee.isolation.caps import Caps
from mlx_referee.isolation.sandbox import Mounts, Sandbox
from mlx_referee.isolation.tree import ProcessTree
from mlx_referee.storage.cache import remove_with
from mlx_referee.storage.trees import digest_of

TOOL = Path("/usr/bin/sandbox-exec")
LOG_TOOL = Path("/usr/bin/log")
_USER_FOLDERS = (65536, 65537, 65538)  # _CS_DARWIN_USER_DIR, _TEMP_DIR and _CACHE_DIR
_SHOWN_DENIALS = 100
_DENIAL = re.compile(r"(?i)Sandbox: python[\d.]*\(\d+\) (deny.*)")

# Not all of /System: /System/Volumes/Data is the user's whole disk under another name.
_SYSTEM = (
    "/System/Library /System/Cryptexes /System/Volumes/Preboot/Cryptexes /Library/Apple"
    " /Library/GPUBundles /bin /usr/bin /usr/lib /usr/share /private/var/db/dyld"
    " /private/var/db/timezone /opt/homebrew/Cellar /opt/homebrew/lib /opt/homebrew/opt"
)

# No rule allows the network or mDNSResponder, so DNS is closed too. The sysctl list leaves out
# kern.proc*, which lists other processes. Denying by default leaves process-info* open, and with it
# every other process's environment, so that has a rule of its own. A later rule wins.
_BASE = """(version 1)
(deny default)
(deny process-info*)
(allow signal (target same-sandbox))
(allow process-info* (target self) (target same-sandbox))
(allow sysctl-read
  (sysctl-name-prefix "hw.") (sysctl-name-prefix "machdep.cpu.") (sysctl-name-prefix "kern.os")
  (sysctl-name-prefix "iogpu.")
  (sysctl-name "kern.argmax" "kern.bootargs" "kern.hostname" "kern.hv_vmm_present"
    "kern.maxfilesperproc" "kern.secure_kernel" "kern.usrstack64" "kern.version"
    "security.mac.lockdown_mode_state" "sysctl.proc_translated"))
(allow file-read* (literal "/" "/dev/random" "/dev/urandom" "/dev/zero"))
(allow file-read-metadata (literal "/etc" "/tmp" "/var"))
(allow file-read* file-write-data (literal "/dev/null"))
"""

# The paravirtual client is the GPU of a virtual Mac. dirhelper says where the shader cache is.
_METAL = """(allow iokit-open (iokit-user-client-class
  "AGXDeviceUserClient" "AppleParavirtDeviceUserClient" "IOSurfaceRootUserClient"))
(allow iokit-get-properties)
(allow mach-lookup
  (global-name "com.apple.MTLCompilerService") (xpc-service-name "com.apple.MTLCompilerService"))
(allow mach-lookup (global-name "com.apple.bsd.dirhelper"))
"""


class Seatbelt(Sandbox):
    name = "seatbelt"
    remedy = "Run the referee outside any other sandbox: Seatbelt profiles do not nest."

    def system_paths(self) -> list[Path]:
        return [Path(path) for path in _SYSTEM.split()]

    def start(
        self, argv: Sequence[str], mounts: Mounts, env: Mapping[str, str], limits: Caps
    ) -> ProcessTree:
        """Start a tree with a shader cache of its own, which is capped and removed like scratch."""
        suffix = _suffix(mounts.scratch)
        caches = tuple(folder / suffix for folder in user_folders())
        disk_bytes = dict(limits.disk_bytes)
        for folder in caches:
            remove_with(mounts.scratch, folder)
            folder.mkdir(mode=0o700)
            disk_bytes[folder] = limits.disk_bytes[mounts.scratch]
        return super().start(
            argv,
            replace(mounts, caches=caches),
            {**env, "DIRHELPER_USER_DIR_SUFFIX": suffix},
            replace(limits, disk_bytes=disk_bytes),
        )

    def kernel_folders(self, scratch: Path) -> dict[str, Path]:
        shader_cache = user_folders()[-1] / _suffix(scratch)
        return {**super().kernel_folders(scratch), "metal": shader_cache}

    def logged_denials(self, seconds: float) -> list[str] | None:
        command = [str(LOG_TOOL), "show", "--style", "compact"]
        command += ["--predicate", 'sender == "Sandbox"']
        command += ["--last", f"{math.ceil(seconds / 60)}m"]
        try:
            log = subprocess.run(command, capture_output=True, timeout=120, check=True).stdout
        except (OSError, subprocess.SubprocessError):
            return None
        denials = _DENIAL.findall(log.decode(errors="replace"))
        return list(dict.fromkeys(denials))[:_SHOWN_DENIALS]

    def confine(self, argv: Sequence[str], mounts: Mounts) -> list[str]:
        if not TOOL.exists():
            raise FileNotFoundError(f"{TOOL} is missing")
        profile, parameters = self.profile(mounts)
        command = [str(TOOL)]
        for name, path in parameters.items():
            command += ["-D", f"{name}={path}"]
        return [*command, "-p", profile, *argv]

    def profile(self, mounts: Mounts) -> tuple[str, dict[str, Path]]:
        """Return the profile's text, and the path that each of its parameters stands for."""
        readable = [*self.system_paths(), *mounts.read_only, *mounts.writable]
        ancestors = sorted({parent for path in readable for parent in path.parents})
        rules = [_BASE, _METAL]  # importing MLX opens Metal, even to use the CPU
        parameters = {}

        def allow(operations: str, paths: Sequence[Path], *, scope: str, group: str) -> None:
            for number, path in enumerate(paths):
                name = f"{group}_{number}"
                parameters[name] = path
                rules.append(f'(allow {operations} ({scope} (param "{name}")))')

        allow(
            "file-read* file-map-executable process-exec", readable, scope="subpath", group="READ"
        )
        allow("file-write*", mounts.writable, scope="subpath", group="WRITE")
        # Metal's compiler is another process, to which a worker lends its cache.
        allow("file-issue-extension", mounts.caches, scope="subpath", group="LEND")
        allow("file-read-metadata", ancestors, scope="literal", group="ABOVE")
        for number in range(len(mounts.writable)):  # or it could swap the folder for a link
            rules.append(f'(deny file-write-unlink (literal (param "WRITE_{number}")))')
        if mounts.children:  # a daemon would outlive the tree, and could run on its rival's clock
            rules.append("(allow process-fork)")
        if mounts.port is not None:
            address = f'"localhost:{mounts.port:d}"'
            rules.append(f"(allow network-bind network-inbound (local tcp {address}))")
            rules.append(f"(allow network-outbound (remote tcp {address}))")
        return "\n".join(rules), parameters


def _suffix(scratch: Path) -> str:
    """Name a tree's own folders after its scratch folder, which no other tree has."""
    return f"mlx-referee-{digest_of(str(scratch))[:24]}"


def user_folders() -> list[Path]:
    """Return the folders under /private/var/folders in which macOS keeps this user's caches."""
    folders = [os.confstr(name) for name in _USER_FOLDERS]
    return [Path(folder).resolve() for folder in folders if folder]
