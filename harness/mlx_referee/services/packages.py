"""Installs packages with pip, and a challenge's extra ones into a cached folder of their own."""

import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from mlx_referee.errors import Code, RefereeError, RunError, UsageError
from mlx_referee.progress import Progress
from mlx_referee.storage.cache import area_lock, cache_area, temporary_folder
from mlx_referee.storage.trees import digest_of

PIP = (sys.executable, "-P", "-m", "pip", "install", "--quiet", "--no-input")


def install_packages(requirements: Sequence[str], progress: Progress) -> Path:
    key = digest_of([sorted(requirements), sys.implementation.cache_tag, platform.machine()])
    folder = cache_area("packages") / key
    with area_lock("packages"), temporary_folder() as staging:
        if not folder.exists():
            progress.stage("Installing the worker packages")
            run_pip("--target", str(staging / key), *requirements)
            (staging / key).rename(folder)
    return folder


def run_pip(*arguments: str) -> None:
    """Install wheels only: building from source would run a package's code outside the sandbox."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "pip.log")  # only it tells an index that is down from a missing wheel
        flags = ["--only-binary=:all:", "--disable-pip-version-check", "--log", str(log)]
        command = [*PIP, *flags, *arguments]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode != 0:
            raise _failure(result.stderr, log.read_bytes() if log.exists() else b"")


def _failure(printed: str, log: bytes) -> RefereeError:
    """Blame the requirements only if every index answered."""
    # No line with a URL is passed on, since an index's can hold a password.
    lines = [line for line in printed.strip().splitlines() if "://" not in line]
    if re.search(rb"Could not fetch URL \S+: (?!404 )", log):
        return RunError(Code.DOWNLOAD_FAILED, "pip could not read the package index.")
    if missing := re.search(r"No matching distribution found for (.+)", "\n".join(lines)):
        python = ".".join(platform.python_version_tuple()[:2])
        return UsageError(
            f"{missing[1]}: has no wheel for Python {python} on {platform.system()}"
            f" {platform.machine()}. Check the package's name and version. Only wheels are"
            " installed, because building from source would run its code outside the sandbox."
        )
    if "ResolutionImpossible" in printed:
        return UsageError(
            "The packages have no set of wheels that fit together. Run `pip install --dry-run"
            " --only-binary=:all:` on them to see the conflict, and change their versions."
        )
    return RunError(Code.DOWNLOAD_FAILED, f"pip failed. {''.join(lines[-1:])}")
