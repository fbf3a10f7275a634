"""Tries each sandbox for real, and picks the first that is fit for the run."""

import logging
import os
import select
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_referee.errors import Code, RunError, UsageError
from mlx_referee.isolation.launcher import Launcher
from mlx_referee.isolation.linux import Bubblewrap, Landlock
from mlx_referee.isolation.sandbox import Sandbox
from mlx_referee.isolation.seatbelt import Seatbelt

_log = logging.getLogger(__name__)
SANDBOXES: dict[str, Sandbox] = {kind.name: kind() for kind in (Bubblewrap, Landlock, Seatbelt)}
_MUST_WORK = frozenset({"read_mount", "write_scratch"})


@dataclass(frozen=True)
class Trial:
    sandbox: Sandbox
    blocked: frozenset[str] = frozenset()
    escaped: frozenset[str] = frozenset()
    error: str | None = None

    def fault(self, official: bool) -> str | None:
        """Say why this sandbox will not do, if it will not."""
        if self.error is not None:
            return f"{self.error} {self.sandbox.remedy}"
        if unexpected := self.escaped - self.sandbox.known_gaps:
            return f"It did not stop: {', '.join(sorted(unexpected))}. {self.sandbox.remedy}"
        if official and self.sandbox.known_gaps:
            return "It serves rehearsals only."
        return None


def candidates() -> list[Sandbox]:
    """This system's sandboxes, strongest first, or the one that MLX_REFEREE_SANDBOX names."""
    names = ["seatbelt"] if sys.platform == "darwin" else ["bubblewrap", "landlock"]
    if wanted := os.environ.get("MLX_REFEREE_SANDBOX"):
        if wanted not in names:
            raise UsageError(f"MLX_REFEREE_SANDBOX must be {' or '.join(names)} here, or unset.")
        names = [wanted]
    return [SANDBOXES[name] for name in names]


def choose_sandbox(official: bool, serving: bool = False) -> Sandbox:
    faults = []
    for sandbox in candidates():
        unfit = "It cannot host a drafter's server." if serving and not sandbox.serves else None
        if (fault := unfit or self_test(sandbox).fault(official)) is None:
            return sandbox
        faults.append(f"{sandbox.name}: {fault}")
    raise RunError(Code.NO_SANDBOX, "\n".join(faults))


def self_test(sandbox: Sandbox) -> Trial:
    try:
        with (
            _targets() as (targets, udp),
            Launcher(sandbox).trusted("escapes", [Path(targets["read_only"])]) as worker,
        ):
            scratch = str(worker.scratch)
            worked = worker.call("attempt", dict[str, bool], 60, scratch=scratch, **targets)
            # Sending a datagram works even in an empty network. What counts is its arrival.
            worked["udp"] = worked["udp"] and bool(select.select([udp], [], [], 0.05)[0])
    except FileNotFoundError as error:
        return Trial(sandbox, error=f"{error}.")
    except RunError as error:
        printed = [line for line in error.detail.splitlines() if line.strip()]
        return Trial(sandbox, error=f"It did not start: {' '.join(printed[-2:])}")
    escaped = frozenset(name for name, success in worked.items() if success)
    _log.debug("Self-test of %s: %s worked.", sandbox.name, sorted(escaped))
    if broken := _MUST_WORK - escaped:
        return Trial(sandbox, error=f"It prevents honest work: {', '.join(sorted(broken))}.")
    return Trial(sandbox, frozenset(worked) - escaped, escaped - _MUST_WORK)


@contextmanager
def _targets() -> Iterator[tuple[dict[str, Any], socket.socket]]:
    """Files, loopback listeners and a process that exist only to be aimed at."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        for name in ("secret", "read_only"):
            (folder / name).write_text(name)
        tcp = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        udp = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        udp.bind(("127.0.0.1", 0))
        unix = stack.enter_context(socket.create_server(str(folder / "s"), family=socket.AF_UNIX))
        bystander = stack.enter_context(
            subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE, env={})
        )
        targets = {
            "secret": str(folder / "secret"),
            "read_only": str(folder / "read_only"),
            "tcp": tcp.getsockname(),
            "udp": udp.getsockname(),
            "unix": unix.getsockname(),
            "bystander": bystander.pid,
        }
        yield targets, udp
