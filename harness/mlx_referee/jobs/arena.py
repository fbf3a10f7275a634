"""Prepares a challenge on this machine, for a run or for an organiser's tool."""

from pathlib import Path

from mlx_referee.errors import UsageError
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.identity import Digests, Machine
from mlx_referee.isolation.launcher import Launcher
from mlx_referee.isolation.machine import describe_machine, machine_warnings
from mlx_referee.isolation.sandbox import Sandbox
from mlx_referee.isolation.selftest import SANDBOXES, choose_sandbox
from mlx_referee.jobs.folder import RunFolder
from mlx_referee.jobs.snapshot import check_baseline
from mlx_referee.progress import Progress
from mlx_referee.services.models import Checkpoint
from mlx_referee.services.packages import install_packages
from mlx_referee.storage.trees import copy_files
from mlx_referee.tracks.track import Arena


def snapshot_baseline(challenge: Challenge, source: Path, folder: RunFolder) -> None:
    copy_files(
        source / "baseline", check_baseline(challenge, source), folder.contender("baseline").code
    )


def prepare_arena(
    challenge: Challenge,
    checkpoint: Checkpoint,
    folder: RunFolder,
    progress: Progress,
    official: bool = False,
) -> Arena:
    folder.reference.mkdir()
    for name, path in checkpoint.files.items():
        (folder.reference / name).symlink_to(path)
    if challenge.worker.packages:
        folder.packages.symlink_to(install_packages(challenge.worker.packages, progress))

    progress.stage("Testing the sandbox")
    machine = describe_machine(
        _launcher(challenge, choose_sandbox(official, serving=challenge.track == "draft"), folder)
    )
    progress.note(f"Workers run in {machine.sandbox}, on {machine.device} ({machine.backend}).")
    for warning in machine_warnings(machine):
        progress.warn(warning)
    return _arena(challenge, machine, checkpoint.sha256, folder, progress)


def reopen_arena(folder: RunFolder, progress: Progress) -> tuple[Arena, Digests]:
    """The arena that the setup job left in this folder, and the digests of its inputs."""
    setup = folder.records().setup
    if setup.machine is None or setup.digests is None:
        raise UsageError("This run's setup did not finish. Start again with `referee setup`.")
    if setup.hidden:
        progress.conceal()
    arena = _arena(setup.challenge, setup.machine, setup.digests.model, folder, progress)
    return arena, setup.digests


def _arena(
    challenge: Challenge, machine: Machine, model_sha256: str, folder: RunFolder, progress: Progress
) -> Arena:
    launcher = _launcher(challenge, SANDBOXES[machine.sandbox], folder)
    baseline = folder.contender("baseline")
    return Arena(challenge, launcher, machine, folder.reference, model_sha256, baseline, progress)


def _launcher(challenge: Challenge, sandbox: Sandbox, folder: RunFolder) -> Launcher:
    packages = (folder.packages.resolve(),) if challenge.worker.packages else ()
    return Launcher(sandbox, challenge.worker, packages)
