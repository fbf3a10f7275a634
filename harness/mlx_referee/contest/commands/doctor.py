"""`referee doctor`: try everything that a run needs, and say how to fix what is missing."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from mlx_referee.errors import RunError
from mlx_referee.isolation.launcher import Launcher
from mlx_referee.isolation.machine import NO_COMPILER, SLOW_BLAS, describe_machine, machine_warnings
from mlx_referee.isolation.sandbox import Sandbox
from mlx_referee.isolation.selftest import Trial, candidates, self_test
from mlx_referee.storage.cache import cache_area

LOW_DISK_GB = 3
_NO_CGROUP = (
    "Workers are stopped by signals, so official runs take the noisy exclusive schedule. On Linux,"
    " `systemd-run --user --scope -p Delegate=yes referee ...` gives them a freezer instead."
)
_NO_MLX = (
    "Reinstall the referee with pip, which brings MLX. It needs Apple silicon with a Metal device,"
    " or Linux with glibc 2.35 or later."
)


@dataclass(frozen=True)
class Symptom:
    """With any `failed` symptom no run is possible."""

    name: str
    state: Literal["ok", "warning", "failed", "skipped"]
    text: str


def examine() -> list[Symptom]:
    try:
        cache = cache_area("temporary").parent
    except OSError as error:
        return [Symptom("Cache", "failed", f"{error}. Set MLX_REFEREE_CACHE to a writable folder.")]
    free = shutil.disk_usage(cache).free / 1e9
    low = " Free some space, or set MLX_REFEREE_CACHE." if free < LOW_DISK_GB else ""
    symptoms = [Symptom("Cache", "warning" if low else "ok", f"{cache}, {free:.0f} GB free.{low}")]

    trials = [self_test(sandbox) for sandbox in candidates()]
    usable = [trial.sandbox for trial in trials if trial.fault(official=False) is None]
    symptoms += [_sandbox(trial, bool(usable)) for trial in trials]
    if not usable:
        return [*symptoms, Symptom("MLX", "skipped", "It runs only inside a sandbox.")]
    if all(trial.fault(official=True) for trial in trials):
        symptoms.append(Symptom("Official runs", "warning", "No sandbox here is fit for them."))
    return symptoms + list(_backend(usable[0]))


def _sandbox(trial: Trial, another_works: bool) -> Symptom:
    name = f"Sandbox: {trial.sandbox.name}"
    if fault := trial.fault(official=False):
        return Symptom(name, "warning" if another_works else "failed", fault)
    text = f"Stopped {', '.join(sorted(trial.blocked))}."
    if trial.escaped:
        text += f" Did not stop {', '.join(sorted(trial.escaped))}."
    return Symptom(name, "ok", f"{text} {trial.fault(official=True) or 'Fit for official runs.'}")


def _backend(sandbox: Sandbox) -> Iterator[Symptom]:
    try:
        machine = describe_machine(Launcher(sandbox))
    except RunError as error:
        yield Symptom("MLX", "failed", f"{error.detail.strip().splitlines()[-1]} {_NO_MLX}")
        return
    versions, warnings = machine.versions, machine_warnings(machine)
    yield Symptom(
        "MLX", "ok" if versions.mlx else "warning", f"{versions.summary}, Python {versions.python}"
    )
    hardware = machine.device_name or f"{machine.processor}, {machine.cores} cores"
    yield Symptom("Device", "ok", f"{machine.device}: {hardware}, {machine.memory_gb:g} GB of RAM")
    if machine.freezer == "cgroup":
        yield Symptom("Freezer", "ok", "Each worker gets a control group of its own.")
    else:
        yield Symptom("Freezer", "warning", _NO_CGROUP)
    if SLOW_BLAS in warnings:
        yield Symptom("BLAS", "warning", f"{machine.blas}. {SLOW_BLAS}")
    else:
        yield Symptom("BLAS", "ok", machine.blas if machine.device_name else machine.backend)
    if NO_COMPILER in warnings:
        yield Symptom("Compiler", "warning", NO_COMPILER)
