"""A running sandboxed process tree: its pipe, its caps, and freeze, thaw, usage and kill."""

import json
import os
import select
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

import psutil

from mlx_referee.errors import Code, RunError
from mlx_referee.interrupts import uninterrupted
from mlx_referee.isolation.interpreter import module_command
from mlx_referee.isolation.memory import peak_bytes
from mlx_referee.storage.trees import disk_use

WATCH_SECONDS = 0.5
KEPT_OUTPUT_BYTES = 4000
_READ_BYTES = 1 << 16


@dataclass(frozen=True)
class Limits:
    """Caps on a whole tree. `disk_bytes` has one for each writable folder."""

    memory_bytes: float
    processes: int
    output_bytes: float
    disk_bytes: Mapping[Path, float]


@dataclass(frozen=True)
class Usage:
    peak_memory_bytes: int
    processes: int


class ProcessTree:
    """Starts `argv` under a supervisor. MLX_REFEREE_PIPE tells it its two descriptors.

    There is no watchdog thread to disturb a timing: the caps are checked while waiting.
    """

    def __init__(
        self, argv: Sequence[str], env: Mapping[str, str], cwd: Path, limits: Limits, helpers: int
    ) -> None:
        """`helpers` is how many processes in the tree are the sandbox's own."""
        self._limits, self._helpers = limits, helpers
        self._members: list[psutil.Process] = []
        self._peak = self._printed = 0
        self._watched = monotonic()
        self._killed = False
        self.output = b""
        """The end of stdout and stderr. It is data, never a log line."""

        their_in, self._requests = os.pipe()
        self._replies, their_out = os.pipe()
        self._prints, their_prints = os.pipe()
        their_lifeline, self._lifeline = os.pipe()
        spec = {
            "argv": list(argv),
            "env": {**env, "MLX_REFEREE_PIPE": f"{their_in},{their_out}"},
            "pipe": [their_in, their_out],
            "lifeline": their_lifeline,
            "file_bytes": int(max(limits.disk_bytes.values())) + (1 << 20),
        }
        try:
            self._supervisor = subprocess.Popen(
                module_command("mlx_referee.isolation.supervisor", json.dumps(spec)),
                stdin=subprocess.DEVNULL,
                stdout=their_prints,
                stderr=their_prints,
                cwd=cwd,
                env={},
                pass_fds=(their_in, their_out, their_lifeline),
                start_new_session=True,  # no terminal to type into, and Ctrl-C reaches only us
            )
        finally:
            for descriptor in (their_in, their_out, their_prints, their_lifeline):
                os.close(descriptor)
        self._root = psutil.Process(self._supervisor.pid)
        for descriptor in (self._requests, self._replies, self._prints):
            os.set_blocking(descriptor, False)

    def write(self, data: bytes, deadline: float) -> None:
        """Raises EOFError if the other end is closed."""
        pending = memoryview(data)
        while pending:
            try:
                pending = pending[os.write(self._requests, pending) :]
            except BlockingIOError:
                self._wait(self._requests, select.POLLOUT, deadline)
            except BrokenPipeError:
                raise EOFError from None

    def read(self, deadline: float) -> bytes:
        """At least one byte. Raises EOFError if the other end is closed."""
        self._wait(self._replies, select.POLLIN, deadline)
        if data := os.read(self._replies, _READ_BYTES):
            return data
        raise EOFError

    def freeze(self) -> None:
        """Stop every process that the last `usage` or `enforce` found."""
        self._signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self._signal(signal.SIGCONT)

    def usage(self) -> Usage:
        with suppress(psutil.Error):
            self._members = self._root.children(recursive=True)
        self._peak = max(self._peak, sum(peak_bytes(member.pid) for member in self._members))
        return Usage(self._peak, max(len(self._members) - self._helpers, 0))

    def enforce(self) -> None:
        """Raise if the tree is over a cap, or has been."""
        usage, limits = self.usage(), self._limits
        if usage.processes > limits.processes:
            raise RunError(Code.PROCESS_LIMIT, f"The limit is {limits.processes} processes.")
        if usage.peak_memory_bytes > limits.memory_bytes:
            raise RunError(Code.MEMORY_LIMIT, f"The limit is {limits.memory_bytes / 1e9:g} GB.")
        for folder, allowed in limits.disk_bytes.items():
            if disk_use(folder) > allowed:
                raise RunError(Code.DISK_LIMIT, f"The limit is {allowed / 1e9:g} GB.")
        self._watched = monotonic()

    def enforce_if_due(self, seconds: float = WATCH_SECONDS) -> None:
        if monotonic() - self._watched >= seconds:
            self.enforce()

    def exit_code(self, seconds: float) -> int | None:
        """Wait a little for the command to end. 128 + n stands for signal n."""
        with suppress(subprocess.TimeoutExpired):
            self._supervisor.wait(seconds)
        while self._drain():
            pass
        return self._supervisor.returncode

    def kill(self) -> None:
        """End every process, and wait until they are gone."""
        with uninterrupted():
            if self._killed:
                return
            self._killed = True
            os.close(self._lifeline)
            with suppress(subprocess.TimeoutExpired):
                self._supervisor.wait(30)
            self._signal(signal.SIGKILL)  # in case the supervisor itself was stopped or killed
            self._supervisor.kill()
            self._supervisor.wait()
            for descriptor in (self._requests, self._replies, self._prints):
                os.close(descriptor)

    def _wait(self, descriptor: int, event: int, deadline: float) -> None:
        poller = select.poll()
        poller.register(descriptor, event)
        poller.register(self._prints, select.POLLIN)
        while True:
            self.enforce_if_due()
            left = deadline - monotonic()
            if left <= 0:
                raise RunError(Code.TIMEOUT)
            ready = dict(poller.poll(min(left, WATCH_SECONDS) * 1000))
            if self._prints in ready and not self._drain():
                poller.unregister(self._prints)
            if descriptor in ready:
                return

    def _drain(self) -> bool:
        try:
            data = os.read(self._prints, _READ_BYTES)
        except BlockingIOError:
            return False
        self.output = (self.output + data)[-KEPT_OUTPUT_BYTES:]
        self._printed += len(data)
        if self._printed > self._limits.output_bytes:
            raise RunError(
                Code.OUTPUT_LIMIT, f"The limit is {self._limits.output_bytes / 1e6:g} MB."
            )
        return bool(data)

    def _signal(self, number: int) -> None:
        for member in self._members:
            with suppress(psutil.Error):
                member.send_signal(number)  # psutil checks that the id has not been reused
