"""Installs a challenge's extra worker packages into a cached folder of their own."""

import platform
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from mlx_referee.errors import Code, RunError
from mlx_referee.progress import Progress
from mlx_referee.storage.cache import area_lock, cache_area, temporary_folder
from mlx_referee.storage.trees import digest_of


def install_packages(requirements: Sequence[str], progress: Progress) -> Path:
    key = digest_of([sorted(requirements), sys.implementation.cache_tag, platform.machine()])
    folder = cache_area("packages") / key
    with area_lock("packages"), temporary_folder() as staging:
        if not folder.exists():
            progress.stage("Installing the worker packages")
            # Wheels only: building from source would run a package's code outside the sandbox.
            command = [sys.executable, "-P", "-m", "pip", "install", "--only-binary=:all:"]
            command += ["--quiet", "--no-input", "--target", str(staging / key), *requirements]
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode != 0:
                # Only pip's verdict: its other lines can name an index with a password in its URL.
                last = result.stderr.strip().splitlines()[-1:]
                reason = "".join(line for line in last if "://" not in line)
                raise RunError(Code.DOWNLOAD_FAILED, f"worker.packages: pip failed. {reason}")
            (staging / key).rename(folder)
    return folder
