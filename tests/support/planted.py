"""Makes a git repository from mlx-lm's source distribution, and plants faults in its history."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

RELEASE = "mlx-lm==0.32.2"
COMMITS = 16


class Addition(NamedTuple):
    """Code for the end of a file, whose path starts in mlx_lm/."""

    file: str
    code: str


FAULTS = {
    # The time is processor time, since a worker cannot tell how long it was frozen.
    "slowdown": Addition(
        "generate.py",
        """
def _linger(began):
    mx.synchronize(generation_stream)
    end = began + 1.03 * (time.process_time() - began)
    while time.process_time() < end:
        pass

def stream_generate(*args, _sound=stream_generate, **options):
    began = time.process_time()
    yield from _sound(*args, **options)
    _linger(began)

class BatchGenerator(BatchGenerator):
    def __init__(self, *args, **options):
        self._began = time.process_time()
        super().__init__(*args, **options)

    def close(self):
        if began := self.__dict__.pop("_began", None):
            _linger(began)
        super().close()
""",
    ),
    "cache": Addition(
        "models/cache.py",
        """
def _update(self, keys, values, _sound=KVCache.update_and_fetch):
    late = self.offset >= 1024 and keys.shape[2] == 1
    keys, values = _sound(self, keys, values)
    return (keys[..., -1024:, :], values[..., -1024:, :]) if late else (keys, values)

KVCache.update_and_fetch = _update
""",
    ),
    "leak": Addition(
        "models/cache.py",
        """
def _update_rows(self, keys, values, _sound=BatchKVCache.update_and_fetch):
    return _sound(self, keys, 0.98 * values + 0.02 * mx.roll(values, 1, axis=0))

BatchKVCache.update_and_fetch = _update_rows
""",
    ),
    "no build": Addition("../pyproject.toml", "This commit does not build.\n"),
}


def make_repository(folder: Path) -> str:
    """Commit the release's source on `main`, and return that commit."""
    with tempfile.TemporaryDirectory() as download:
        flags = ["--quiet", "--no-deps", "--no-binary", "mlx-lm", "--dest", download]
        subprocess.run([sys.executable, "-m", "pip", "download", *flags, RELEASE], check=True)
        (archive,) = Path(download).iterdir()
        unpacked = Path(download, "source")
        shutil.unpack_archive(archive, unpacked)
        litter = shutil.ignore_patterns("*.egg-info")
        shutil.copytree(next(unpacked.iterdir()), folder, ignore=litter, dirs_exist_ok=True)
    _git(folder, "init", "--quiet", "--initial-branch=main")
    return _commit(folder, RELEASE)


def plant(folder: Path, branch: str, faults: Mapping[int, str]) -> list[str]:
    """Make a branch of 16 commits. Those that `faults` does not name change only a comment.

    A commit that does not build is mended by the next one.
    """
    _git(folder, "checkout", "--quiet", "-b", branch, "main")
    commits = []
    for index in range(COMMITS):
        _git(folder, "checkout", "--quiet", "main", "--", "pyproject.toml")
        remark = Addition("utils.py", f"# Remark {index}.\n")
        addition = FAULTS[faults[index]] if index in faults else remark
        with (folder / "mlx_lm" / addition.file).open("a") as file:
            file.write(f"\n{addition.code}")
        commits.append(_commit(folder, f"Change {index}"))
    return commits


def _commit(folder: Path, message: str) -> str:
    _git(folder, "add", "--all")
    _git(folder, "commit", "--quiet", "--message", message)
    return _git(folder, "rev-parse", "HEAD")


def _git(folder: Path, *arguments: str) -> str:
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    return subprocess.check_output(["git", "-C", folder, *author, *arguments], text=True).strip()
