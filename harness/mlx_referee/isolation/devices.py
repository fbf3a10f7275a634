"""Watches a GPU from outside the workers: the work that they leave on it, its memory, its heat."""

import plistlib
import re
import subprocess
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from mlx_referee.errors import Code, RunError
from mlx_referee.formats.types import Device
from mlx_referee.isolation.client import Worker
from mlx_referee.isolation.launcher import Launcher
from mlx_referee.isolation.tree import ProcessTree

_START_SECONDS = 120
_DRAIN_SECONDS = 60
_BUSY: Any = bool | None
_NVIDIA_BRAKES = 0x08 | 0x20 | 0x40 | 0x80
"""NVML's reasons for a lower clock that mean trouble: slowdown, two kinds of heat, power brake."""


class DeviceWatch:
    """The interface, and also the watch for a CPU, where a freeze stops all work."""

    needs_whole_tasks = False
    """Whether the sides must take turns by whole tasks, because a freeze within one is not fair."""

    def __init__(self) -> None:
        self._throttlings = _throttlings()

    def drain(self) -> bool:
        """Wait for any work that a frozen worker left on the device. Say whether there was any."""
        return False

    def busy_seconds(self, tree: ProcessTree) -> float:
        """Return the device's running total of the time that it has worked for a tree."""
        return 0.0

    def used_bytes(self) -> int:
        """Return how much of the device's own memory is in use."""
        return 0

    def throttling(self) -> bool:
        """Say whether the device reports that heat or power is slowing it."""
        before = self._throttlings
        self._throttlings = _throttlings()
        return self._throttlings > before


class CudaWatch(DeviceWatch):
    def __init__(self, probe: Worker) -> None:
        super().__init__()
        self._probe = probe

    def drain(self) -> bool:
        with _blaming_the_machine():
            self._probe.tree.skip_checks()  # it is trusted, and a side may pay for this wait
            busy: bool | None = self._probe.call(
                "wait_until_idle", _BUSY, 2 * _DRAIN_SECONDS, patience=_DRAIN_SECONDS
            )
        if busy is None:
            raise RunError(Code.TIMEOUT, "The work that it left on the GPU did not end.")
        return busy

    def used_bytes(self) -> int:
        with _blaming_the_machine():
            return self._probe.call("used_bytes", int, _DRAIN_SECONDS)

    def throttling(self) -> bool:
        query = "--query-gpu=clocks_throttle_reasons.active"
        printed = _output("nvidia-smi", query, "--format=csv")
        for reasons in re.findall(rb"0x[0-9a-fA-F]+", printed):
            if int(reasons, 16) & _NVIDIA_BRAKES:
                return True
        return super().throttling()


class MetalWatch(DeviceWatch):
    """Reads each process's GPU time from the I/O Registry.

    Metal runs processes side by side, so a probe's kernel would not wait for a worker's.
    """

    # A frozen worker's queued work runs on, so a deeper queue would win time at every freeze.
    needs_whole_tasks = True

    def busy_seconds(self, tree: ProcessTree) -> float:
        clients = _output("/usr/sbin/ioreg", "-a", "-r", "-c", "AGXDeviceUserClient")
        return gpu_seconds(clients, tree.pids())

    def throttling(self) -> bool:
        printed = _output("/usr/bin/notifyutil", "-g", "com.apple.system.thermalpressurelevel")
        words = printed.split()
        return bool(words) and words[-1] != b"0"


def gpu_seconds(registry: bytes, pids: Collection[int]) -> float:
    """Sum these processes' time on the GPU, from `ioreg -a`'s list of the GPU's clients."""
    if not registry.strip():
        return 0.0
    creators = tuple(f"pid {pid}," for pid in pids)
    nanoseconds = 0
    for client in plistlib.loads(registry):
        if client.get("IOUserClientCreator", "").startswith(creators):
            for usage in client.get("AppUsage", ()):
                nanoseconds += int(usage.get("accumulatedGPUTime", 0))
    return 1e-9 * nanoseconds


@contextmanager
def watch_device(launcher: Launcher, device: Device) -> Iterator[DeviceWatch]:
    if device != "cuda":
        yield MetalWatch() if device == "metal" else DeviceWatch()
        return
    # Closed by hand: an error that passed through `trusted` would be blamed on the machine.
    with closing(ExitStack()) as stack:
        probe = stack.enter_context(launcher.trusted("card"))
        with _blaming_the_machine():
            probe.call("start", type(None), _START_SECONDS, device=launcher.settings.device)
        yield CudaWatch(probe)


@contextmanager
def _blaming_the_machine() -> Iterator[None]:
    """The probe is trusted, so its failure is never a contestant's."""
    try:
        yield
    except RunError as error:
        raise error.blamed_on(Code.ENVIRONMENT_BROKEN) from None


def _throttlings() -> int:
    """Count the times that Linux has slowed a core for its heat."""
    total = 0
    for path in Path("/sys/devices/system/cpu").glob("cpu*/thermal_throttle/core_throttle_count"):
        with suppress(OSError, ValueError):
            total += int(path.read_text())
    return total


def _output(*command: str) -> bytes:
    try:
        return subprocess.run(command, capture_output=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return b""
