"""A running sandboxed process tree: its pipe, its caps, and freeze, thaw, usage and kill."""

import json
import math
import os
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic

import psutil

from mlx_referee.errors import Code, RunError
from mlx_referee.interrupts import uninterrupted
from mlx_referee.isolation.caps import Caps, Usage, enforce_caps
from mlx_referee.isolation.cgroup import new_cgroup
from mlx_referee.isolation.interpreter import module_command
from mlx_referee.isolation.members import Members, running_processes
from mlx_referee.isolation.supervisor import KernelCaps, SupervisorSpec
from mlx_referee.protocol import LOGITS_BYTES

WATCH_SECONDS = 0.5
STALL_SECONDS = 3.0
KEPT_OUTPUT_BYTES = 1 << 16
_READ_BYTES = 1 << 16
_FREEZE_SECONDS = 60
_KILL_SECONDS = 30


class ProcessTree:
    """Starts `argv` under a supervisor. Its environment names its pipe and its shared memory.

    There is no watchdog thread to disturb a timing: the caps are checked while waiting.
    """

    def __init__(
        self, argv: Sequence[str], env: Mapping[str, str], cwd: Path, limits: Caps, helpers: int
    ) -> None:
        """`helpers` is how many processes in the tree are the sandbox's own."""
        self._limits = limits
        self._helpers = helpers
        tasks = 2 * limits.threads  # a backstop, past the point at which a check names the fault
        self._cgroup = new_cgroup(tasks)
        self._peak_bytes = 0
        self._printed_bytes = 0
        self._checked_at = monotonic()
        self._is_frozen_for_sure = False
        self._usage_while_frozen: Usage | None = None
        self._killed = False
        self.stalled_seconds = 0.0
        """How long the referee has itself been paused while it waited for this tree."""
        self.output = b""
        """The end of stdout and stderr. It is data, never a log line."""

        # Each pipe has one end here. The other goes to the worker or to its supervisor.
        worker_requests, self._requests = os.pipe()
        self._replies, worker_replies = os.pipe()
        self._prints, worker_prints = os.pipe()
        supervisor_lifeline, self._lifeline = os.pipe()
        self._logits = _shared_memory(cwd)
        spec = SupervisorSpec(
            argv=list(argv),
            env={
                **env,
                "MLX_REFEREE_PIPE": f"{worker_requests},{worker_replies}",
                "MLX_REFEREE_LOGITS": str(self._logits),
            },
            command_descriptors=[worker_requests, worker_replies, self._logits],
            lifeline=supervisor_lifeline,
            cgroup=None if self._cgroup is None else str(self._cgroup.path),
            caps=KernelCaps(
                tasks=tasks,
                cores=list(limits.cores),
                file_bytes=int(max(limits.disk_bytes.values())) + (1 << 20),
            ),
        )
        older = running_processes()
        try:
            self._supervisor = _start_supervisor(spec, cwd, output=worker_prints)
        finally:
            for descriptor in (worker_requests, worker_replies, worker_prints, supervisor_lifeline):
                os.close(descriptor)
        self._members = Members(self._supervisor.pid, older)
        for descriptor in (self._requests, self._replies, self._prints):
            os.set_blocking(descriptor, False)
        self._pollers = {
            self._requests: self._new_poller(self._requests, select.POLLOUT),
            self._replies: self._new_poller(self._replies, select.POLLIN),
        }

    def write(self, data: bytes, deadline: float) -> None:
        """Send all of the bytes. Raises EOFError if the other end is closed."""
        pending: bytes | memoryview = data
        while True:
            try:
                written = os.write(self._requests, pending)
                if written == len(pending):
                    return
                pending = memoryview(pending)[written:]
            except BlockingIOError:
                if not self._wait(self._requests, deadline):
                    raise RunError(Code.TIMEOUT) from None
            except BrokenPipeError:
                raise EOFError from None

    def readable(self, deadline: float) -> bool:
        return self._wait(self._replies, deadline)

    def read(self, deadline: float) -> bytes:
        """Return at least one byte. Raises EOFError if the other end is closed."""
        if not self._wait(self._replies, deadline):
            raise RunError(Code.TIMEOUT)
        if data := os.read(self._replies, _READ_BYTES):
            return data
        raise EOFError

    def read_shared(self, into: memoryview) -> None:
        """Copy from the shared memory. A mapping would crash the referee if the worker cut it."""
        if os.preadv(self._logits, [into], 0) != len(into):
            raise RunError(Code.PROTOCOL_VIOLATION, "The shared memory was cut short.")

    @property
    def has_cgroup(self) -> bool:
        return self._cgroup is not None

    def freeze(self) -> None:
        """Freeze the tree.

        Without a control group, a process can wake itself, and a new one is not yet known.
        """
        if self._cgroup is None:
            self._members.stop()
        elif not self._cgroup.freeze(monotonic() + _FREEZE_SECONDS):
            raise RunError(Code.TIMEOUT, "The worker did not come to rest after its turn.")
        self._is_frozen_for_sure = self.has_cgroup

    def check_while_frozen(self) -> None:
        """Check the caps off the clock, early enough that none falls due on it."""
        if self._cgroup is None and self._members.may_have_grown:
            self.enforce()
            self._members.stop()
        if monotonic() - self._checked_at >= WATCH_SECONDS / 2:
            self.enforce()

    def thaw(self) -> None:
        self._is_frozen_for_sure = False
        self._usage_while_frozen = None
        if self._cgroup is None:
            self._members.signal(signal.SIGCONT)
        else:
            self._cgroup.thaw()

    def move_to(self, cores: Sequence[int]) -> None:
        """Hold a frozen tree to other cores. Only a control group can do that for sure."""
        if self._cgroup is not None:
            self._cgroup.pin(cores)
        elif sys.platform == "linux":
            for pid in self.pids():
                with suppress(OSError, psutil.Error):
                    for thread in psutil.Process(pid).threads():
                        os.sched_setaffinity(thread.id, cores)

    def cpu_seconds(self) -> float:
        if self._cgroup is None:
            return self._members.cpu_seconds()
        return self._cgroup.cpu_seconds()

    def thread_seconds(self) -> dict[int, float]:
        """Give the processor time of each living thread, by its id."""
        self._members.look()
        return self._members.thread_seconds()

    def disk_bytes_read(self) -> int | None:
        self._members.look()
        return self._members.disk_bytes_read()

    def usage(self) -> Usage:
        members = self._members
        members.look()
        unlinked = members.unlinked(self._helpers)
        resident = members.peak_bytes(cap=self._limits.memory_bytes - unlinked.in_memory)
        self._peak_bytes = max(self._peak_bytes, resident + unlinked.in_memory)
        return Usage(
            peak_memory_bytes=self._peak_bytes,
            processes=max(len(members) - self._helpers, 0),
            threads=members.threads(),
            unlinked_disk_bytes=math.inf if unlinked.hidden else unlinked.on_disk,
        )

    def pids(self) -> list[int]:
        supervisor = psutil.Process(self._supervisor.pid)
        return [member.pid for member in supervisor.children(recursive=True)]

    def restart_peak(self) -> None:
        """Check the caps, then forget the peak memory so far."""
        self.enforce()
        self._usage_while_frozen = None
        with suppress(OSError):
            self._members.restart_peaks()
            self._peak_bytes = 0

    def skip_checks(self) -> None:
        """Put off the next check of the caps."""
        self._checked_at = monotonic()

    def enforce(self) -> Usage:
        """Raise if the tree is over a cap, or has been. One look does for a whole freeze."""
        usage = self._usage_while_frozen
        if usage is None:
            usage = self.usage()
            enforce_caps(usage, self._limits)
        if self._is_frozen_for_sure:
            self._usage_while_frozen = usage
        self._checked_at = monotonic()
        return usage

    def exit_code(self, seconds: float) -> int | None:
        """Wait a little for the command to end. 128 + n stands for signal n."""
        with suppress(subprocess.TimeoutExpired):
            self._supervisor.wait(seconds)
        while self._read_output():
            pass
        return self._supervisor.returncode

    def abort(self) -> None:
        """End the tree under another thread, which then finds its pipe closed."""
        with suppress(OSError):
            os.write(self._lifeline, b"x")

    def kill(self) -> None:
        """End every process, and wait until they are gone."""
        with uninterrupted():
            if self._killed:
                return
            self._killed = True
            os.close(self._lifeline)  # at this, the supervisor kills the tree and ends
            with suppress(subprocess.TimeoutExpired):
                self._supervisor.wait(_KILL_SECONDS)
            # In case the supervisor itself was stopped or killed.
            self._members.signal(signal.SIGKILL)
            self._supervisor.kill()
            self._supervisor.wait()
            for descriptor in (self._requests, self._replies, self._prints, self._logits):
                os.close(descriptor)
            if self._cgroup is not None:
                self._cgroup.close()

    def _new_poller(self, descriptor: int, event: int) -> "select.poll":
        poller = select.poll()
        poller.register(self._prints, select.POLLIN)  # first, so that it is never passed over
        poller.register(descriptor, event)
        return poller

    def _wait(self, descriptor: int, deadline: float) -> bool:
        """Say whether a pipe became ready in time. Meanwhile, check the caps and take output."""
        poller = self._pollers[descriptor]
        while True:
            now = monotonic()
            if now - self._checked_at >= WATCH_SECONDS:
                self.enforce()
            wait = min(max(deadline - now, 0), WATCH_SECONDS)
            began = monotonic()
            events = poller.poll(1000 * wait)
            late = monotonic() - began - wait
            if late > STALL_SECONDS:  # no fault of the worker's
                self.stalled_seconds += late
                deadline += late
            for ready, _ in events:
                if ready == descriptor:
                    return True
                if not self._read_output():
                    poller.unregister(self._prints)
            if wait == 0:
                return False

    def _read_output(self) -> bool:
        """Take some of what the tree has printed, and say whether there was any."""
        try:
            data = os.read(self._prints, _READ_BYTES)
        except BlockingIOError:
            return False
        self.output = (self.output + data)[-KEPT_OUTPUT_BYTES:]
        self._printed_bytes += len(data)
        if self._printed_bytes > self._limits.output_bytes:
            raise RunError(
                Code.OUTPUT_LIMIT, f"The limit is {self._limits.output_bytes / 1e6:g} MB."
            )
        return bool(data)


def _start_supervisor(spec: SupervisorSpec, cwd: Path, output: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        module_command("mlx_referee.isolation.supervisor", json.dumps(spec)),
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        cwd=cwd,
        env={},
        pass_fds=(*spec["command_descriptors"], spec["lifeline"]),
        start_new_session=True,  # no terminal to type into, and Ctrl-C reaches only the referee
    )


def _shared_memory(scratch: Path) -> int:
    if sys.platform == "linux":
        descriptor = os.memfd_create("logits")
    else:
        descriptor, name = tempfile.mkstemp(dir=scratch)  # where the sandbox lets it write
        Path(name).unlink()
    os.ftruncate(descriptor, LOGITS_BYTES)
    return descriptor
