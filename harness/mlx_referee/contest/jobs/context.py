"""Prepares a challenge on this machine, for a run or for an organiser's tool."""

import logging
from collections.abc import Mapping
from pathlib import Path

from mlx_referee.contest.jobs.folder import RunFolder
from mlx_referee.contest.jobs.toolchains import admit_toolchains, read_toolchains, write_toolchains
from mlx_referee.contest.snapshot import check_baseline
from mlx_referee.contest.tracks import track_of
from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.runtimes.rules import sessions_ahead
from mlx_referee.errors import UsageError
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.identity import Digests, Machine
from mlx_referee.isolation.caps import spare_cores
from mlx_referee.isolation.checkout import copy_as_committed
from mlx_referee.isolation.interpreter import library_paths
from mlx_referee.isolation.launcher import Launcher
from mlx_referee.isolation.machine import describe_machine, machine_warnings
from mlx_referee.isolation.sandbox import Sandbox
from mlx_referee.isolation.selftest import SANDBOXES, choose_sandbox
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.kernels import KernelCache, compiler_identity, owner_of
from mlx_referee.measure.reference import as_reference
from mlx_referee.models.checkpoints import Checkpoint
from mlx_referee.progress import Progress
from mlx_referee.services.packages import install_packages
from mlx_referee.storage.cache import keep_for
from mlx_referee.storage.kernel_archives import lasting_archive
from mlx_referee.storage.trees import folder_digest

_log = logging.getLogger(__name__)


def snapshot_baseline(challenge: Challenge, source: Path, folder: RunFolder) -> None:
    copy_as_committed(
        source / "baseline", check_baseline(challenge, source), folder.engine("baseline").code
    )


def prepare_context(
    challenge: Challenge,
    checkpoint: Checkpoint,
    folder: RunFolder,
    progress: Progress,
    private_places: Mapping[str, Path],
    official: bool = False,
) -> RunContext:
    """`private_places` are the folders, besides the run's own, that no toolchain may hold."""
    folder.reference.mkdir()
    for name, path in checkpoint.files.items():
        (folder.reference / name).symlink_to(path)
    if challenge.worker.packages:
        folder.packages.symlink_to(install_packages(challenge.worker.packages, progress))
    # Later jobs are other processes, and `referee clean --all` may come between them.
    keep_for(folder.private, [*checkpoint.files.values(), folder.packages.resolve()])

    progress.stage("Testing the sandbox")
    sandbox = choose_sandbox(official, serving=track_of(challenge).runs_a_server)
    launcher = _launcher(challenge, sandbox, folder)
    places = {**private_places, "the run folder": folder.root}
    write_toolchains(folder.toolchains, admit_toolchains(launcher, places, official))
    machine = describe_machine(launcher)
    _log.debug("%s", machine)
    progress.note(f"Workers run in {machine.sandbox}, on {machine.device} ({machine.backend}).")
    for warning in machine_warnings(machine):
        progress.warn(warning)
    return _context(challenge, machine, folder, model_sha256=checkpoint.sha256, progress=progress)


def reopen_context(folder: RunFolder, progress: Progress) -> tuple[RunContext, Digests]:
    """Return the context that the setup job left in this folder, and its inputs' digests."""
    setup = folder.records().setup
    if setup.machine is None or setup.digests is None:
        raise UsageError("This run's setup did not finish. Start again with `referee setup`.")
    if setup.hidden:
        progress.conceal()
    context = _context(
        setup.challenge, setup.machine, folder, model_sha256=setup.digests.model, progress=progress
    )
    return context, setup.digests


def _context(
    challenge: Challenge,
    machine: Machine,
    folder: RunFolder,
    *,
    model_sha256: str,
    progress: Progress,
) -> RunContext:
    launcher = _launcher(challenge, SANDBOXES[machine.sandbox], folder).on_device(machine.device)
    baseline = folder.engine("baseline")
    return RunContext(
        launcher=launcher,
        spare_cores=tuple(spare_cores(launcher.cores)[: sessions_ahead(challenge, machine)]),
        toolchains=read_toolchains(folder.toolchains),
        limits=challenge.limits,
        max_tokens=challenge.max_tokens,
        chunk_tokens=challenge.workload.chunk_tokens,
        cold_files=challenge.workload.cold_files,
        chat=challenge.chat,
        model_folder=folder.reference,
        progress=progress,
        device=machine.device,
        stint_seconds=track_of(challenge).stint_seconds(challenge, machine.device),
        challenge=challenge,
        machine=machine,
        model_sha256=model_sha256,
        baseline=baseline,
        reference=as_reference(baseline),
        kernels=_baselines_kernels(baseline, launcher, machine, model_sha256),
    )


def _baselines_kernels(
    baseline: Engine, launcher: Launcher, machine: Machine, model_sha256: str
) -> KernelCache:
    """Only the baseline's kernels outlive a run, and every side gets a copy of them."""
    import_path = [*launcher.packages, *library_paths()]
    compiler = compiler_identity(import_path, machine.hardware)
    archive = lasting_archive(["contest", compiler, folder_digest(baseline.code), model_sha256])
    return KernelCache(lasting={owner_of(baseline): archive}, shared=archive)


def _launcher(challenge: Challenge, sandbox: Sandbox, folder: RunFolder) -> Launcher:
    packages = (folder.packages.resolve(),) if challenge.worker.packages else ()
    return Launcher(sandbox, challenge.worker, packages)
