"""Gives a drafter's shell script what an activated environment would: `python` and its tools."""

import shlex
import shutil
import sys
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

_TUNED_BLAS = "from mlx_referee.worker.blas import load_tuned_blas\nload_tuned_blas()\n"


def with_commands(env: Mapping[str, str], scratch: Path) -> dict[str, str]:
    """Add the commands to an environment.

    The environment's own bin folder is outside the sandbox, so the commands are made anew.
    """
    folder = scratch / ".referee"
    folder.mkdir()
    import_path = f"{folder}:{env['PYTHONPATH']}"
    # Added to whatever path the script sets, because the packages come by no other way.
    whole_path = "${PYTHONPATH:+$PYTHONPATH:}" + shlex.quote(import_path)
    python = f"PYTHONPATH={whole_path} exec {shlex.quote(sys.executable)}"
    for name, arguments in _python_arguments().items():
        script = folder / name
        script.write_text(f'#!/bin/sh\n{python} {arguments} "$@"\n')
        script.chmod(0o755)
    (folder / "sitecustomize.py").write_text(_TUNED_BLAS)
    activated = {
        **env,
        "PATH": f"{folder}:{env['PATH']}",
        "PYTHONPATH": import_path,
        "PYTHONUNBUFFERED": "1",
    }
    if sys.platform == "linux" and not shutil.which("g++"):
        activated["MLX_DISABLE_COMPILE"] = "1"
    return activated


def _python_arguments() -> dict[str, str]:
    """For each command, return the arguments with which Python runs it."""
    arguments = {"python": "", "python3": ""}
    for entry in metadata.entry_points(group="console_scripts"):
        function = f"{entry.module}:{entry.attr}"
        program = f"import sys, pkgutil; sys.exit(pkgutil.resolve_name('{function}')())"
        arguments.setdefault(Path(entry.name).name, f"-c {shlex.quote(program)}")
    return arguments
