"""The Python that runs inside a sandbox: where its files are, and how it starts."""

import importlib.util
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mlx_referee.storage.bundled import PACKAGE

# The interpreter behind any virtual environment, whose folder may also hold private files.
EXECUTABLE = Path(getattr(sys, "_base_executable", sys.executable)).resolve()

_BOOT = (
    "import runpy, sys;"
    "sys.path += sys.argv.pop(1).split(':');"
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


def library_paths() -> list[Path]:
    """List the folders of installed packages, without the current one or PYTHONPATH."""
    installed = []
    for entry in sys.path:
        folder = Path(entry)
        if folder.name in ("site-packages", "dist-packages") and folder.is_dir():
            installed.append(folder.resolve())
    return list(dict.fromkeys([*installed, PACKAGE.parent]))


def interpreter_paths() -> list[Path]:
    """List what the interpreter itself reads."""
    prefix = Path(sys.base_prefix).resolve()
    # A macOS framework build keeps its library and its real executable beside bin and lib.
    parts = ("bin", "lib", "lib64", "Python", "Resources")
    return [EXECUTABLE, *(prefix / part for part in parts if (prefix / part).exists())]


def import_path(first: Sequence[Path]) -> str:
    """Join the folders that a sandboxed Python imports from, in the form of PYTHONPATH."""
    return ":".join(str(folder) for folder in [*first, *library_paths()])


def module_command(module: str, *arguments: str, first: Sequence[Path] = ()) -> list[str]:
    """Run a module with no site hooks, no .pth files and nothing from the environment."""
    python = [str(EXECUTABLE), "-I", "-S", "-B", "-u"]
    return [*python, "-c", _BOOT, import_path(first), module, *arguments]


def prime_read_only_caches() -> None:
    """Compile mlx-lm's bytecode from trusted code, since workers can read it but not write it.

    Some installers leave that to the first import, so each worker would compile mlx-lm anew.
    """
    spec = importlib.util.find_spec("mlx_lm")
    if spec is None or spec.cached is None or Path(spec.cached).exists():
        return
    with suppress(subprocess.TimeoutExpired):
        command = [sys.executable, "-P", "-c", "import mlx_lm"]
        env = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}  # many container images set it
        subprocess.run(command, env=env, capture_output=True, timeout=300)
