"""`referee doctor`: try everything that a run needs, and say how to fix what is missing."""

import os
import platform
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mlx_referee import __version__
from mlx_referee.errors import RunError
from mlx_referee.formats.settings import Limits
from mlx_referee.formats.text import neutralise
from mlx_referee.isolation.launcher import Launcher
from mlx_referee.isolation.machine import NO_COMPILER, SLOW_BLAS, describe_machine, machine_warnings
from mlx_referee.isolation.sandbox import Sandbox
from mlx_referee.isolation.selftest import SelfTestResult, candidates, self_test
from mlx_referee.measure.alternation import run_alone
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.drivers.fed_tokens.driver import FedTokens
from mlx_referee.measure.drivers.fed_tokens.requests import FedRequest
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.runtime import load_runtime
from mlx_referee.progress import Progress
from mlx_referee.storage.bundled import harness_digest
from mlx_referee.storage.cache import CacheError, cache_area, temporary_folder

LOW_DISK_GB = 3
_NO_CGROUP = (
    "Workers are stopped by signals, so official runs take the noisy exclusive schedule. On Linux,"
    " `systemd-run --user --scope -p Delegate=yes referee ...` gives them a freezer instead."
)
_NO_MLX = (
    "Reinstall the referee with pip, which brings MLX. It needs Apple silicon with a Metal device,"
    " or Linux with glibc 2.35 or later."
)
_NO_MODEL = "No run would work here. `referee doctor --report` prints the details for a bug report."
_SETTINGS = (
    "MLX_REFEREE_SANDBOX",
    "MLX_REFEREE_CGROUP",
    "MLX_REFEREE_BLAS",
    "CUDA_VISIBLE_DEVICES",
)


@dataclass(frozen=True)
class Symptom:
    """With any `failed` symptom no run is possible."""

    name: str
    state: Literal["ok", "warning", "failed", "skipped"]
    text: str
    detail: str = ""
    """All that a failed worker said, for a report."""


def examine() -> list[Symptom]:
    try:
        cache = cache_area("temporary").parent
    except CacheError as error:
        return [Symptom("Cache", "failed", str(error))]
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


def report(symptoms: list[Symptom], seconds: float) -> str:
    """Return what a bug report needs. `seconds` is how long ago the examination began."""
    lines = [
        f"referee {__version__} ({harness_digest()[:12]}), Python {platform.python_version()}",
        platform.platform(),
        *(f"{name}={os.environ[name]}" for name in _SETTINGS if name in os.environ),
        "",
    ]
    for symptom in symptoms:
        lines.append(f"[{symptom.state}] {symptom.name}: {symptom.text}")
        lines += [f"    {line}" for line in symptom.detail.splitlines()]
    for sandbox in candidates():
        denials = sandbox.logged_denials(seconds)
        lines += ["", f"Denials by {sandbox.name} in the system's log:"]
        if denials is None:
            denials = ["skipped: there is no log to read. The self-test's are above."]
        lines += [f"    {denial}" for denial in denials or ["none"]]
    text, home = "\n".join(lines), str(Path.home()).rstrip("/")
    return neutralise(text.replace(f"{home}/", "~/") if home else text)


def _failed(name: str, error: RunError, remedy: str) -> Symptom:
    cause = (error.detail.strip().splitlines() or [str(error.code)])[-1]
    return Symptom(name, "failed", f"{cause} {remedy}", error.detail)


def _sandbox(trial: SelfTestResult, another_works: bool) -> Symptom:
    name = f"Sandbox: {trial.sandbox.name}"
    if fault := trial.fault(official=False):
        return Symptom(name, "warning" if another_works else "failed", fault)
    text = f"Stopped {', '.join(sorted(trial.blocked))}."
    if trial.escaped:
        text += f" Did not stop {', '.join(sorted(trial.escaped))}."
    if trial.not_run:
        text += f" Skipped {', '.join(sorted(trial.not_run))}."
    return Symptom(name, "ok", f"{text} {trial.fault(official=True) or 'Fit for official runs.'}")


def _backend(sandbox: Sandbox) -> Iterator[Symptom]:
    try:
        machine = describe_machine(Launcher(sandbox))
    except RunError as error:
        yield _failed("MLX", error, _NO_MLX)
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
    if not (versions.mlx and versions.mlx_lm):
        yield Symptom("Model", "skipped", "It needs mlx and mlx-lm.")
        return
    try:
        _run_tiny_model(sandbox)
    except RunError as error:
        yield _failed("Model", error, _NO_MODEL)
        return
    compiled = " and compiled a new kernel" if machine.compile else ""
    yield Symptom("Model", "ok", f"A submission's worker ran a tiny 4-bit model{compiled}.")


def _run_tiny_model(sandbox: Sandbox) -> None:
    """Load and step a runtime just as a run does, under the same confinement."""
    with temporary_folder() as folder:
        (folder / "runtime.py").write_text("from mlx_referee.worker.checkup import load\n")
        bench = Bench(
            launcher=Launcher(sandbox),
            limits=Limits(),
            max_tokens=8,
            chunk_tokens=4,
            model_folder=folder,
            progress=Progress(),
        )
        with load_runtime(bench, Engine("candidate", folder, folder)) as runtime:
            request = FedRequest("checkup", prompt_tokens=[1, 2, 3, 4], fed_tokens=[5, 6])
            run_alone(FedTokens(bench), runtime, [request])
