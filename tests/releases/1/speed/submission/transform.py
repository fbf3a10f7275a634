"""Runs once, off the clock: turns the reference checkpoint into the files that `load` reads."""

import shutil
from pathlib import Path

from mlx_referee import Context


def transform(reference: Path, out: Path, context: Context) -> None:
    for file in reference.iterdir():
        shutil.copyfile(file, out / file.name)
