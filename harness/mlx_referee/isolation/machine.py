"""Finds out what workers really run on, by asking one."""

import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from mlx_referee import __version__
from mlx_referee.errors import Code, RunError
from mlx_referee.formats.identity import Machine
from mlx_referee.formats.types import as_label
from mlx_referee.isolation.caps import usable_cores, usable_memory_bytes
from mlx_referee.isolation.interpreter import prime_read_only_caches
from mlx_referee.isolation.launcher import Launcher

SLOW_BLAS = (
    "MLX is on its reference BLAS, so prefill is about 30 times slower than it should be and"
    " scores will not carry over to a tuned machine. Run `pip install scipy-openblas32`, and unset"
    " MLX_REFEREE_BLAS."
)
NO_COMPILER = "There is no g++, so mx.compile is off for both sides. Install g++ to turn it on."
CUDA_BUILD_ON_A_CPU = (
    'The device is "cpu", but this is MLX\'s CUDA build. That needs the card even to compute on the'
    " CPU, and a worker on the CPU is given none. Use the GPU, or install the referee in an"
    " environment that has no mlx-cuda package."
)
_CUDA_FAULT = re.compile(r"libcuda\.so|cudaMemGetInfo")
"""Without the card, that build fails to load the driver, or else to make its first array."""


class NoGpuError(RunError):
    def __init__(self) -> None:
        super().__init__(
            Code.ENVIRONMENT_BROKEN,
            'worker.device is "gpu", but MLX finds neither Metal nor CUDA here. Run this on a'
            " machine with a GPU, or change that setting.",
        )


def describe_machine(launcher: Launcher) -> Machine:
    prime_read_only_caches()
    wanted = launcher.settings.device
    device = "cpu" if wanted == "cpu" else "auto"  # a worker that lacks its GPU would crash
    try:
        with launcher.trusted("backend") as worker:
            facts = worker.call("describe", dict[str, Any], seconds=120, device=device)
            facts["freezer"] = "cgroup" if worker.tree.has_cgroup else "signals"
    except RunError as error:
        if wanted == "cpu" and _CUDA_FAULT.search(error.detail):
            raise RunError(Code.ENVIRONMENT_BROKEN, CUDA_BUILD_ON_A_CPU) from None
        raise
    if wanted == "gpu" and facts["device"] == "cpu":
        raise NoGpuError
    facts["versions"]["referee"] = __version__
    facts |= {
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "processor": _processor(),
        "cores": usable_cores(),
        "memory_gb": round(usable_memory_bytes() / 1e9, 1),
        "threads": launcher.on_device(facts["device"]).threads,
        "sandbox": launcher.sandbox.name,
    }
    labels = {key: as_label(value) for key, value in facts.items() if isinstance(value, str)}
    return msgspec.convert(facts | labels, Machine)


def machine_warnings(machine: Machine) -> list[str]:
    warnings = []
    if machine.device == "cpu" and not machine.blas_tuned:
        warnings.append(SLOW_BLAS)
    wants_compiler = sys.platform == "linux" and "MLX_DISABLE_COMPILE" not in os.environ
    if wants_compiler and not machine.compile:
        warnings.append(NO_COMPILER)
    return warnings


def _processor() -> str:
    with suppress(OSError):
        if sys.platform == "darwin":
            command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.run(command, capture_output=True, text=True).stdout.strip()
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.machine()
