"""`referee doctor`: try everything that a run needs, and say how to fix what is missing."""

import os
import platform
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from mlx_referee import __version__
from mlx_referee.contest.jobs.toolchains import (
    NO_OFFICIAL_BUILDS,
    admit_toolchain,
    can_build_officially,
)
from mlx_referee.errors import RunError
from mlx_referee.formats.challenge import read_challenge_to_run
from mlx_referee.formats.identity import Machine
from mlx_referee.formats.settings import Limits, WorkerSettings
from mlx_referee.formats.text import neutralise
from mlx_referee.isolation.launcher import Launcher
from mlx_referee.isolation.machine import NO_COMPILER, SLOW_BLAS, describe_machine, machine_warnings
from mlx_referee.isolation.sandbox import Sandbox
from mlx_referee.isolation.selftest import SelfTestResult, candidates, self_test
from mlx_referee.isolation.toolchains import (
    AdmittedToolchain,
    Toolchain,
    build_tools,
    python_headers,
)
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
_NO_HEADERS = (
    "Python.h is not installed, so no extension can be built. On Debian and Ubuntu, run"
    " `sudo apt-get install python3-dev`."
)
_TRIAL_SECONDS = 300
_SETTINGS = (
    "MLX_REFEREE_SANDBOX",
    "MLX_REFEREE_CGROUP",
    "MLX_REFEREE_BLAS",
    "CUDA_VISIBLE_DEVICES",
)


@dataclass(frozen=True)
class DoctorFinding:
    """With any `failed` finding no run is possible."""

    name: str
    state: Literal["ok", "warning", "failed", "skipped"]
    text: str
    detail: str = ""
    """All that a failed worker said, for a report."""


def examine(source: Path | None = None) -> list[DoctorFinding]:
    """With the challenge in `source`, also try its toolchains."""
    settings = read_challenge_to_run(source).worker if source else WorkerSettings()
    try:
        cache = cache_area("temporary").parent
    except CacheError as error:
        return [DoctorFinding("Cache", "failed", str(error))]
    findings = [_cache_finding(cache)]

    trials = [self_test(sandbox) for sandbox in candidates()]
    usable = [trial.sandbox for trial in trials if trial.fault(official=False) is None]
    findings += [_sandbox_finding(trial, another_works=bool(usable)) for trial in trials]
    if not usable:
        findings.append(DoctorFinding("MLX", "skipped", "It runs only inside a sandbox."))
        return findings
    if all(trial.fault(official=True) for trial in trials):
        text = "No sandbox here is fit for them."
        findings.append(DoctorFinding("Official runs", "warning", text))
    findings += _worker_findings(usable[0])
    if source and settings.toolchains:
        findings += _toolchain_findings(Launcher(usable[0], settings), source)
    return findings


def report(findings: list[DoctorFinding], seconds: float) -> str:
    """Return what a bug report needs. `seconds` is how long ago the examination began."""
    lines = [
        f"referee {__version__} ({harness_digest()[:12]}), Python {platform.python_version()}",
        platform.platform(),
    ]
    lines += [f"{name}={os.environ[name]}" for name in _SETTINGS if name in os.environ]
    lines.append("")
    for finding in findings:
        lines.append(f"[{finding.state}] {finding.name}: {finding.text}")
        lines += [f"    {line}" for line in finding.detail.splitlines()]
    for sandbox in candidates():
        lines += ["", f"Denials by {sandbox.name} in the system's log:"]
        lines += [f"    {line}" for line in _denial_lines(sandbox, seconds)]
    text = "\n".join(lines)
    if home := str(Path.home()).rstrip("/"):
        text = text.replace(f"{home}/", "~/")
    return neutralise(text)


def _denial_lines(sandbox: Sandbox, seconds: float) -> list[str]:
    denials = sandbox.logged_denials(seconds)
    if denials is None:
        return ["skipped: there is no log to read. The self-test's are above."]
    return denials or ["none"]


def _failed(name: str, error: RunError, remedy: str) -> DoctorFinding:
    lines = error.detail.strip().splitlines()
    cause = lines[-1] if lines else str(error.code)
    return DoctorFinding(name, "failed", f"{cause} {remedy}", detail=error.detail)


def _cache_finding(cache: Path) -> DoctorFinding:
    free_gb = shutil.disk_usage(cache).free / 1e9
    text = f"{cache}, {free_gb:.0f} GB free."
    if free_gb < LOW_DISK_GB:
        text += " Free some space, or set MLX_REFEREE_CACHE."
        return DoctorFinding("Cache", "warning", text)
    return DoctorFinding("Cache", "ok", text)


def _sandbox_finding(trial: SelfTestResult, another_works: bool) -> DoctorFinding:
    name = f"Sandbox: {trial.sandbox.name}"
    if fault := trial.fault(official=False):
        return DoctorFinding(name, "warning" if another_works else "failed", fault)
    sentences = [f"Stopped {', '.join(sorted(trial.blocked))}."]
    if trial.escaped:
        sentences.append(f"Did not stop {', '.join(sorted(trial.escaped))}.")
    if trial.not_run:
        sentences.append(f"Skipped {', '.join(sorted(trial.not_run))}.")
    sentences.append(trial.fault(official=True) or "Fit for official runs.")
    return DoctorFinding(name, "ok", " ".join(sentences))


def _worker_findings(sandbox: Sandbox) -> Iterator[DoctorFinding]:
    """Say what a worker in this sandbox finds, and whether it can run a model."""
    try:
        machine = describe_machine(Launcher(sandbox))
    except RunError as error:
        yield _failed("MLX", error, _NO_MLX)
        return
    yield from _machine_findings(machine)
    yield _model_finding(sandbox, machine)


def _machine_findings(machine: Machine) -> Iterator[DoctorFinding]:
    versions = machine.versions
    libraries = f"{versions.summary}, Python {versions.python}"
    yield DoctorFinding("MLX", "ok" if versions.mlx else "warning", libraries)

    hardware = machine.device_name or f"{machine.processor}, {machine.cores} cores"
    device = f"{machine.device}: {hardware}, {machine.memory_gb:g} GB of RAM"
    yield DoctorFinding("Device", "ok", device)

    if machine.freezer == "cgroup":
        yield DoctorFinding("Freezer", "ok", "Each worker gets a control group of its own.")
    else:
        yield DoctorFinding("Freezer", "warning", _NO_CGROUP)

    warnings = machine_warnings(machine)
    if SLOW_BLAS in warnings:
        yield DoctorFinding("BLAS", "warning", f"{machine.blas}. {SLOW_BLAS}")
    else:
        yield DoctorFinding("BLAS", "ok", machine.blas if machine.device_name else machine.backend)
    if NO_COMPILER in warnings:
        yield DoctorFinding("Compiler", "warning", NO_COMPILER)


def _model_finding(sandbox: Sandbox, machine: Machine) -> DoctorFinding:
    if not (machine.versions.mlx and machine.versions.mlx_lm):
        return DoctorFinding("Model", "skipped", "It needs mlx and mlx-lm.")
    try:
        _run_tiny_model(sandbox)
    except RunError as error:
        return _failed("Model", error, _NO_MODEL)
    compiled = " and compiled a new kernel" if machine.compile else ""
    return DoctorFinding("Model", "ok", f"A submission's worker ran a tiny 4-bit model{compiled}.")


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
        with load_runtime(bench, Engine("candidate", code=folder, weights=folder)) as runtime:
            request = FedRequest("checkup", prompt_tokens=[1, 2, 3, 4], fed_tokens=[5, 6])
            run_alone(FedTokens(bench), runtime, [request])


def _toolchain_findings(launcher: Launcher, source: Path) -> Iterator[DoctorFinding]:
    admitted = []
    for entry in launcher.settings.toolchains:
        try:
            admitted.append(admit_toolchain(entry, launcher, {"the challenge": source}))
        except RunError as error:
            name = f"Toolchain: {Path(entry).name}"
            yield DoctorFinding(name, "failed", neutralise(error.detail))
    toolchains = [each.toolchain for each in admitted]
    for each in admitted:
        yield _trial_finding(each, toolchains, launcher)
    if not python_headers():
        yield DoctorFinding("Python.h", "warning", _NO_HEADERS)
    if not can_build_officially(launcher.sandbox):
        yield DoctorFinding("Official builds", "warning", NO_OFFICIAL_BUILDS)


def _trial_finding(
    admitted: AdmittedToolchain, toolchains: Sequence[Toolchain], launcher: Launcher
) -> DoctorFinding:
    """Build a program as a transform would, and run it as a runtime would, with no toolchain."""
    toolchain = admitted.toolchain
    name = f"Toolchain: {toolchain.name}"
    if toolchain.program is None:
        return DoctorFinding(name, "ok", f"{admitted.version}, in {toolchain.folder}.")
    step = "build a program. Install what it lacks, and name any other compiler that it calls"
    try:
        with (
            build_tools(toolchains) as tools,
            replace(launcher, build_tools=tools).trusted("toolchain") as builder,
        ):
            program = builder.call("build", str, _TRIAL_SECONDS, name=toolchain.name)
            if not program:
                text = f"{admitted.version}. It starts. A build was skipped: its flags are unknown."
                return DoctorFinding(name, "ok", text)
            step = "build a program that runs without it. Check that the cache may hold programs"
            with launcher.trusted("toolchain", read_only=[builder.scratch]) as runner:
                runner.call("run", type(None), _TRIAL_SECONDS, program=program)
    except RunError as error:
        return DoctorFinding(name, "failed", neutralise(f"It cannot {step}.\n{error.detail}"))
    return DoctorFinding(name, "ok", f"{admitted.version}. It built a program, which ran.")
