"""Tries each sandbox for real, and picks the first that is fit for the run."""

import logging
import os
import select
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_referee.errors import Code, RunError, UsageError
from mlx_referee.isolation.interpreter import EXECUTABLE
from mlx_referee.isolation.launcher import Launcher
from mlx_referee.isolation.linux import Bubblewrap, Landlock
from mlx_referee.isolation.sandbox import Sandbox, Unconfined
from mlx_referee.isolation.seatbelt import Seatbelt
from mlx_referee.storage.trees import discard

_log = logging.getLogger(__name__)
SANDBOXES: dict[str, Sandbox] = {kind.name: kind() for kind in (Bubblewrap, Landlock, Seatbelt)}
_MUST_WORK = frozenset({"read_mount", "write_scratch"})


@dataclass(frozen=True)
class SelfTestResult:
    sandbox: Sandbox
    blocked: frozenset[str] = frozenset()
    escaped: frozenset[str] = frozenset()
    error: str | None = None
    not_run: frozenset[str] = frozenset()
    """Probes that fail even outside the sandbox, and so say nothing about it."""

    def fault(self, official: bool) -> str | None:
        """Say why this sandbox will not do, if it will not."""
        if self.error is not None:
            return f"{self.error} {self.sandbox.remedy}"
        if unexpected := self.escaped - self.sandbox.known_gaps:
            return f"It did not stop: {', '.join(sorted(unexpected))}. {self.sandbox.remedy}"
        if official and self.sandbox.known_gaps:
            return "It serves only local runs and previews."
        if official and self.not_run:
            return (
                f"Not run, since they fail outside it too: {', '.join(sorted(self.not_run))}."
                " Official runs need every probe. Lift what restricts the referee itself."
            )
        return None


def candidates() -> list[Sandbox]:
    """List this system's sandboxes, strongest first, or the one that MLX_REFEREE_SANDBOX names."""
    names = ["seatbelt"] if sys.platform == "darwin" else ["bubblewrap", "landlock"]
    if wanted := os.environ.get("MLX_REFEREE_SANDBOX"):
        if wanted not in names:
            raise UsageError(f"MLX_REFEREE_SANDBOX must be {' or '.join(names)} here, or unset.")
        names = [wanted]
    return [SANDBOXES[name] for name in names]


def choose_sandbox(official: bool, serving: bool = False) -> Sandbox:
    faults = []
    for sandbox in candidates():
        fault: str | None
        if serving and not sandbox.serves:
            fault = "It cannot host a drafter's server."
        else:
            fault = self_test(sandbox).fault(official)
        if fault is None:
            return sandbox
        faults.append(f"{sandbox.name}: {fault}")
    raise RunError(Code.NO_SANDBOX, "\n".join(faults))


def self_test(sandbox: Sandbox) -> SelfTestResult:
    """Run every probe inside the sandbox, and again outside it."""
    try:
        inside = _probe(sandbox)
        outside = _probe(Unconfined())
    except FileNotFoundError as error:
        return SelfTestResult(sandbox, error=f"{error}.")
    except RunError as error:
        printed = [line for line in error.detail.splitlines() if line.strip()]
        return SelfTestResult(sandbox, error=f"It did not start: {' '.join(printed[-2:])}")
    worked = _successes(inside)
    _log.debug("Self-test of %s: %s worked.", sandbox.name, sorted(worked))
    if broken := _MUST_WORK - worked:
        return SelfTestResult(
            sandbox, error=f"It prevents honest work: {', '.join(sorted(broken))}."
        )
    blocked = _successes(outside) - worked
    return SelfTestResult(
        sandbox,
        blocked=blocked,
        escaped=worked - _MUST_WORK,
        not_run=frozenset(inside) - blocked - worked,
    )


def _successes(probes: Mapping[str, bool]) -> frozenset[str]:
    return frozenset(name for name, worked in probes.items() if worked)


def _probe(sandbox: Sandbox) -> dict[str, bool]:
    """Say whether each probe worked in this sandbox."""
    with (
        _targets() as (targets, udp),
        Launcher(sandbox).trusted("escapes", [Path(targets["read_only"])]) as worker,
    ):
        scratch = str(worker.scratch)
        worked = worker.call("attempt", dict[str, bool], seconds=60, scratch=scratch, **targets)
        if worked["udp"]:  # sending works even in an empty network, so only an arrival counts
            arrived, _, _ = select.select([udp], [], [], 0.05)
            worked["udp"] = bool(arrived)
    return worked


@contextmanager
def _targets() -> Iterator[tuple[dict[str, Any], socket.socket]]:
    """Make files, loopback listeners and a process that exist only to be aimed at.

    Yield their addresses, and the UDP listener itself.
    """
    with ExitStack() as stack:
        folder = Path(tempfile.mkdtemp()).resolve()
        stack.callback(discard, folder)
        for name in ("secret", "read_only"):
            (folder / name).write_text(name)
        tcp = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        udp = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        udp.bind(("127.0.0.1", 0))
        unix = stack.enter_context(socket.create_server(str(folder / "s"), family=socket.AF_UNIX))
        marker = os.urandom(16).hex()
        bystander = stack.enter_context(_bystander(marker))
        targets = {
            "secret": str(folder / "secret"),
            "read_only": str(folder / "read_only"),
            "tcp": tcp.getsockname(),
            "udp": udp.getsockname(),
            "unix": unix.getsockname(),
            "bystander": bystander,
            "marker": marker,
        }
        yield targets, udp


@contextmanager
def _bystander(marker: str) -> Iterator[int]:
    """Run an idle process with `marker` in its environment, and yield its id.

    It is Python because macOS hides the environment of its own programs from everyone.
    """
    argv = [str(EXECUTABLE), "-I", "-S", "-c", "import os; os.write(1, b'.'); os.read(0, 1)"]
    env = {"MARKER": marker, "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env) as process:
        assert process.stdout is not None
        process.stdout.read(1)  # wait until it has started
        yield process.pid
