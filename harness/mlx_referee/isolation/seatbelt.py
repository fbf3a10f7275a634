"""macOS's Seatbelt, denying by default. Paths are parameters, so none can alter the profile."""

from collections.abc import Sequence
from pathlib import Path

from mlx_referee.isolation.sandbox import Mounts, Sandbox

TOOL = Path("/usr/bin/sandbox-exec")

# Not all of /System: /System/Volumes/Data is the user's whole disk under another name.
_SYSTEM = (
    "/System/Library /System/Cryptexes /System/Volumes/Preboot/Cryptexes /Library/Apple"
    " /Library/GPUBundles /bin /usr/bin /usr/lib /usr/share /private/var/db/dyld"
    " /private/var/db/timezone /opt/homebrew/Cellar /opt/homebrew/lib /opt/homebrew/opt"
)

# No rule allows the network or mDNSResponder, so DNS is closed too. The sysctl list leaves out
# kern.proc*, which would show other processes and their environments.
_BASE = """(version 1)
(deny default)
(allow signal (target same-sandbox))
(allow process-info* (target same-sandbox))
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

# The paravirtual client is the GPU of a virtual Mac. The shader cache is shared, so read-only.
_METAL = """(allow iokit-open (iokit-user-client-class
  "AGXDeviceUserClient" "AppleParavirtDeviceUserClient" "IOSurfaceRootUserClient"))
(allow iokit-get-properties)
(allow mach-lookup
  (global-name "com.apple.MTLCompilerService") (xpc-service-name "com.apple.MTLCompilerService"))
(allow file-read-metadata (subpath "/private/var/folders"))
(allow file-read* (regex #"^/private/var/folders/[^/]+/[^/]+/C/([^/]+/)?com[.]apple[.]metal"))
"""


class Seatbelt(Sandbox):
    name = "seatbelt"
    remedy = "Run the referee outside any other sandbox: Seatbelt profiles do not nest."

    def system_paths(self) -> list[Path]:
        return [Path(path) for path in _SYSTEM.split()]

    def confine(self, argv: Sequence[str], mounts: Mounts) -> list[str]:
        if not TOOL.exists():
            raise FileNotFoundError(f"{TOOL} is missing")
        profile, parameters = self.profile(mounts)
        defined = [word for name, path in parameters.items() for word in ("-D", f"{name}={path}")]
        return [str(TOOL), *defined, "-p", profile, *argv]

    def profile(self, mounts: Mounts) -> tuple[str, dict[str, Path]]:
        readable = [*self.system_paths(), *mounts.read_only, *mounts.writable]
        ancestors = sorted({parent for path in readable for parent in path.parents})
        rules, parameters = [_BASE, _METAL], {}  # importing MLX opens Metal, even to use the CPU
        for group, operations, scope, paths in (
            ("READ", "file-read* file-map-executable process-exec", "subpath", readable),
            ("WRITE", "file-write*", "subpath", mounts.writable),
            ("ABOVE", "file-read-metadata", "literal", ancestors),
        ):
            for number, path in enumerate(paths):
                parameters[f"{group}_{number}"] = path
                rules.append(f'(allow {operations} ({scope} (param "{group}_{number}")))')
        for number in range(len(mounts.writable)):  # or it could swap the folder for a link
            rules.append(f'(deny file-write-unlink (literal (param "WRITE_{number}")))')
        if mounts.children:  # a daemon would outlive the tree, and could run on its rival's clock
            rules.append("(allow process-fork)")
        if mounts.port is not None:
            address = f'"localhost:{mounts.port:d}"'
            rules.append(f"(allow network-bind network-inbound (local tcp {address}))")
            rules.append(f"(allow network-outbound (remote tcp {address}))")
        return "\n".join(rules), parameters
