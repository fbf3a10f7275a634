"""Reads a checked-out folder with the line ends that its commit has.

With `core.autocrlf`, git writes other bytes than it stores. They would give one commit two digests,
and bash cannot run them. Only git knows which files it converted, so no other file is touched.
"""

import hashlib
import math
from collections.abc import Collection, Iterator
from pathlib import Path

from mlx_referee.isolation.git import Repository
from mlx_referee.storage import trees

_CONVERTED = (["i/lf", "w/crlf"], ["i/lf", "w/mixed"])
"""The line ends of a converted file, in the index and in the work tree, as git lists them."""


def copy_as_committed(source: Path, names: Collection[str], target: Path) -> None:
    trees.copy_files(source, names, target)
    for name in _converted_files(source).intersection(names):
        with (target / name).open("wb") as file:
            file.writelines(_committed_lines(source / name))


def committed_digest(folder: Path) -> str:
    """Return the digest that `copy_as_committed` would give the folder's copy."""
    converted = _converted_files(folder)
    digests = {}
    for name in trees.list_files(folder, math.inf, skip=trees.LITTER):
        if name in converted:
            content = b"".join(_committed_lines(folder / name))
            digests[name] = hashlib.sha256(content).hexdigest()
        else:
            digests[name] = trees.file_sha256(folder / name)
    return trees.digest_of(digests)


def _converted_files(folder: Path) -> set[str]:
    listing = Repository(folder, prefix="").ask("ls-files", "--eol", "-z") or ""
    converted = set()
    for entry in listing.split("\0"):
        line_ends, _, name = entry.partition("\t")
        if line_ends.split()[:2] in _CONVERTED:
            converted.add(name)
    return converted


def _committed_lines(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        for line in file:
            yield line.replace(b"\r\n", b"\n")
