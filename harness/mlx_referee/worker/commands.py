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
    (folder := scratch / ".referee").mkdir()
    arguments = dict.fromkeys(("python", "python3"), "")
    for entry in metadata.entry_points(group="console_scripts"):
        call = (
            f"import sys, pkgutil; sys.exit(pkgutil.resolve_name('{entry.module}:{entry.attr}')())"
        )
        arguments.setdefault(Path(entry.name).name, f"-c {shlex.quote(call)}")
    # Added to whatever path the script sets, because the packages come by no other way.
    path = "${PYTHONPATH:+$PYTHONPATH:}" + shlex.quote(f"{folder}:{env['PYTHONPATH']}")
    python = f"PYTHONPATH={path} exec {shlex.quote(sys.executable)}"
    for name, words in arguments.items():
        (folder / name).write_text(f'#!/bin/sh\n{python} {words} "$@"\n')
        (folder / name).chmod(0o755)
    (folder / "sitecustomize.py").write_text(_TUNED_BLAS)
    return {
        **env,
        "PATH": f"{folder}:{env['PATH']}",
        "PYTHONPATH": f"{folder}:{env['PYTHONPATH']}",
        "PYTHONUNBUFFERED": "1",
        **(
            {"MLX_DISABLE_COMPILE": "1"}
            if sys.platform == "linux" and not shutil.which("g++")
            else {}
        ),
    }
