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


def copy_as_committed(source: Path, names: Collection[str], target: Path) -> None:
    trees.copy_files(source, names, target)
    for name in _converted(source).intersection(names):
        with (target / name).open("wb") as file:
            file.writelines(_lines(source / name))


def committed_digest(folder: Path) -> str:
    """Return the digest that `copy_as_committed` would give the folder's copy."""
    converted, digests = _converted(folder), {}
    for name in trees.list_files(folder, math.inf, skip=trees.LITTER):
        if name in converted:
            digests[name] = hashlib.sha256(b"".join(_lines(folder / name))).hexdigest()
        else:
            digests[name] = trees.file_sha256(folder / name)
    return trees.digest_of(digests)


def _converted(folder: Path) -> set[str]:
    listing = Repository(folder, "").ask("ls-files", "--eol", "-z") or ""
    entries = (entry.partition("\t") for entry in listing.split("\0"))
    return {name for ends, _, name in entries if ends.split()[:2] in _CONVERTED}


def _lines(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from (line.replace(b"\r\n", b"\n") for line in file)
