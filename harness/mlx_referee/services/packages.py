"""Installs packages with pip, into cached folders that are checked before each use.

An entry of the cache holds:

    files/   the packages
    digest   what they were when they were installed
    users/   a link to a folder of each run that needs them
"""

import os
import platform
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from mlx_referee.errors import Code, RefereeError, RunError, UsageError
from mlx_referee.isolation.commands import run_supervised
from mlx_referee.progress import Progress
from mlx_referee.storage.cache import area_lock, cache_area, temporary_folder, use_entry
from mlx_referee.storage.digests import known_sha256
from mlx_referee.storage.files import tells_of_a_full_disk, write_atomically
from mlx_referee.storage.trees import content_digest, digest_of, remove_tree

BUILD_SECONDS = 3 * 3600
_PIP = (sys.executable, "-P", "-m", "pip", "install", "--quiet", "--no-input")
_OUT_OF_MEMORY = r"Cannot allocate memory|Killed signal terminated program|exit code: -9\b"
"""What the C library says, and what gcc and pip say when the kernel has killed a child."""
_KILLED_STATUSES = (128 + signal.SIGKILL, 128 + signal.SIGTERM)
"""How a shell or a supervisor reports a child that one of these signals ended."""
_SHOWN_CHARACTERS = 4000
_SERVER_KEY = re.compile(r"MLX_REFEREE_\w*API_KEY")
"""What a build prints may be shown, so it gets none of these."""


def install_packages(requirements: Sequence[str], progress: Progress) -> Path:
    """Return a folder with a challenge's extra packages."""

    def install(target: Path) -> None:
        progress.stage("Installing the worker packages")
        run_pip("--target", str(target), *requirements)

    return cached_packages(["worker", sorted(requirements)], install)


def cached_packages(identity: object, fill: Callable[[Path], None]) -> Path:
    """Return the folder that `fill` makes for `identity`. It is made again if it is damaged."""
    system = [sys.implementation.cache_tag, sys.platform, platform.machine()]
    entry = cache_area("packages") / digest_of({"identity": identity, "system": system})
    use_entry("packages", entry)
    files = entry / "files"
    if not is_damaged(files):
        return files
    with temporary_folder() as staging:
        fill(staging / "files")
        with area_lock("packages"):
            if is_damaged(files):  # or else another run was quicker, and may be using them
                remove_tree(entry / "digest")
                remove_tree(files)
                (staging / "files").rename(files)
                digest = content_digest(files, known_sha256)
                write_atomically(entry / "digest", digest.encode())
    return files


def is_damaged(packages: Path) -> bool:
    """Say whether a folder of the cache is no longer as it was installed. No other folder is."""
    if not packages.is_relative_to(cache_area("packages")):
        return False
    try:
        installed = packages.with_name("digest").read_bytes()
        return content_digest(packages, known_sha256).encode() != installed
    except OSError:
        return True


def build_project(project: Path, target: Path) -> None:
    """Build a folder of source and install it, without its dependencies."""
    try:
        done = _pip("--no-deps", "--target", str(target), str(project), seconds=BUILD_SECONDS)
    except subprocess.TimeoutExpired:
        raise RunError(Code.TIMEOUT, f"It took over {BUILD_SECONDS // 3600} hours.") from None
    if done.returncode != 0:
        shown = "\n".join(_lines_to_show(done.stdout))
        is_offline = "Retrying (Retry(" in done.stdout and "build dependencies" in shown
        code = Code.DOWNLOAD_FAILED if is_offline else Code.CRASHED
        raise RunError(code, shown[-_SHOWN_CHARACTERS:])


def run_build(command: Sequence[str], folder: Path) -> None:
    """Run one command of a build in a folder of source."""
    name, *arguments = command
    program = shutil.which(folder / name if "/" in name else name)
    if program is None:
        raise UsageError(f"The build needs {name}, which is not here. Install it.")
    try:
        done = _run([program, *arguments], name, BUILD_SECONDS, cwd=folder)
    except subprocess.TimeoutExpired:
        raise RunError(Code.TIMEOUT, f"It took over {BUILD_SECONDS // 3600} hours.") from None
    if done.returncode != 0:
        shown = "\n".join(_lines_to_show(done.stdout))[-_SHOWN_CHARACTERS:]
        raise RunError(Code.CRASHED, f"{shown}\n{name} exited with {done.returncode}.")


def run_pip(*arguments: str) -> None:
    """Install wheels only: building from source would run a package's code outside the sandbox."""
    with temporary_folder() as folder:
        log = folder / "pip.log"  # only it tells an index that is down from a missing wheel
        done = _pip("--only-binary=:all:", "--log", str(log), *arguments)
        if done.returncode != 0:
            logged = log.read_bytes() if log.exists() else b""
            raise _explain_failure(done.stdout, logged)


def _pip(*arguments: str, seconds: float | None = None) -> subprocess.CompletedProcess[str]:
    return _run([*_PIP, "--disable-pip-version-check", *arguments], "pip", seconds)


def _run(
    command: Sequence[str], name: str, seconds: float | None, cwd: Path | None = None
) -> subprocess.CompletedProcess[str]:
    """Raise RunError if it is the machine that made it fail."""
    with temporary_folder() as scratch:  # a program that is killed cannot clear up
        no_keys = {variable: "" for variable in os.environ if _SERVER_KEY.fullmatch(variable)}
        done = run_supervised(command, {**no_keys, "TMPDIR": str(scratch)}, seconds, cwd)
    if done.returncode == 0:
        return done
    if tells_of_a_full_disk(done.stdout):
        raise RunError(
            Code.ENVIRONMENT_BROKEN,
            f"The disk filled up while {name} ran. Free some space, or set MLX_REFEREE_CACHE to a"
            " larger disk.",
        )
    was_killed = done.returncode < 0 or done.returncode in _KILLED_STATUSES
    if was_killed or re.search(_OUT_OF_MEMORY, done.stdout):
        raise RunError(
            Code.ENVIRONMENT_BROKEN,
            f"{name} or its compiler was killed, or ran out of memory. Free some, and run again.",
        )
    return done


def _lines_to_show(printed: str) -> list[str]:
    """Leave out each line with a URL, since an index's can hold a password."""
    return [line for line in printed.strip().splitlines() if "://" not in line]


def _explain_failure(printed: str, log: bytes) -> RefereeError:
    """Blame the requirements only if every index answered."""
    lines = _lines_to_show(printed)
    if re.search(rb"Could not fetch URL \S+: (?!404 )", log):
        return RunError(Code.DOWNLOAD_FAILED, "pip could not read the package index.")
    shown = "\n".join(lines)
    if missing := re.search(r"No matching distribution found for (?P<requirement>.+)", shown):
        requirement = missing["requirement"]
        python = f"{sys.version_info.major}.{sys.version_info.minor}"
        return UsageError(
            f"{requirement}: has no wheel for Python {python} on {platform.system()}"
            f" {platform.machine()}. Check the package's name and version. Only wheels are"
            " installed, because building from source would run its code outside the sandbox."
        )
    if "ResolutionImpossible" in printed:
        return UsageError(
            "The packages have no set of wheels that fit together. Run `pip install --dry-run"
            " --only-binary=:all:` on them to see the conflict, and change their versions."
        )
    last_line = lines[-1] if lines else ""
    return RunError(Code.DOWNLOAD_FAILED, f"pip failed. {last_line}")
