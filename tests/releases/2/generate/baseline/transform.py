"""Runs once, off the clock: turns the reference checkpoint into the files that `load` reads."""

from pathlib import Path

from mlx_referee import Context


def transform(reference: Path, out: Path, context: Context) -> None:
    # A link to a reference file costs no copy. To change a file, write a new one in its place.
    for file in reference.iterdir():
        (out / file.name).symlink_to(file)
