"""Lays a commit's editable paths over the trusted submission, and refuses the rest by name."""

import math
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from mlx_referee.errors import Code, RunError, UsageError
from mlx_referee.formats.challenge import Challenge
from mlx_referee.isolation.checkout import copy_as_committed
from mlx_referee.isolation.git import MAX_LISTING_BYTES, GitError, Repository
from mlx_referee.storage import trees

SHOWN_FAULTS = 20
_FOLDER = b"40000"
_FILE = b"100644"
_EXECUTABLE = b"100755"
_ODD_MODES = {b"120000": "is a symbolic link", b"160000": "is a submodule"}
_ID_BYTES = 20
_BLOCK_BYTES = 1 << 20
_MAX_NAME_BYTES = 200


@dataclass(frozen=True)
class TreeEntry:
    folder: str
    """The path of the folder that lists it: empty, or ending in a slash."""
    mode: bytes
    name: bytes
    id: str

    @property
    def path(self) -> str:
        return self.folder + self.name.decode(errors="surrogateescape")


class _PendingFolder(NamedTuple):
    path: str
    id: str


class TooLargeError(Exception):
    pass


class Objects:
    """Reads from git's object store. Nothing is checked out, so no filter runs."""

    def __init__(self, requests: IO[bytes], replies: IO[bytes]) -> None:
        self._requests = requests
        self._replies = replies

    def blocks(self, name: str, kind: str, max_bytes: float) -> Iterator[bytes]:
        """Yield an object's content. Read it to its end, or read nothing more."""
        self._requests.write(f"{name}\n".encode())
        self._requests.flush()
        header = self._replies.readline().split()
        if len(header) != 3:
            raise GitError(f"The repository lacks the {kind} {name}. Fetch the whole commit.")
        _, stored_kind, size = header
        if stored_kind.decode() != kind:
            raise RunError(Code.OVERLAY_REFUSED, f"The commit has {name} as a {kind}. It is none.")
        left = int(size)
        if left > max_bytes:
            raise TooLargeError
        while left:
            block = self._replies.read(min(left, _BLOCK_BYTES))
            if not block:
                break
            left -= len(block)
            yield block
        if self._replies.read(1) != b"\n":
            raise GitError(f"git could not read the {kind} {name}. Fetch the commit again.")

    def tree(self, name: str, folder: str) -> list[TreeEntry]:
        """List the entries as stored. `git ls-tree` would tidy an odd mode out of sight.

        Each is a mode, a space, a name, a zero byte and an id. `folder` is the tree's own path.
        """
        raw = b"".join(self.blocks(name, "tree", MAX_LISTING_BYTES))
        entries = []
        start = 0
        while (zero := raw.find(b"\0", start)) >= 0:
            mode, _, entry_name = raw[start:zero].partition(b" ")
            end = zero + 1 + _ID_BYTES
            entries.append(TreeEntry(folder, mode, entry_name, id=raw[zero + 1 : end].hex()))
            start = end
        return entries


@contextmanager
def open_objects(repository: Repository) -> Iterator[Objects]:
    with repository.start("cat-file", "--batch") as (process, output):
        assert process.stdin is not None
        yield Objects(process.stdin, output)


def refuse_other_changes(repository: Repository, challenge: Challenge, commit: str) -> None:
    """Refuse changes outside the editable paths since the commit left the trusted branch."""
    base = repository.ask("merge-base", "HEAD", commit)
    if base is None:
        if repository.ask("rev-parse", "--is-shallow-repository") == "true":
            raise UsageError("--ref needs the history. Run `git fetch --unshallow` first.")
        raise RunError(Code.OVERLAY_REFUSED, "The commit shares no history with the challenge.")
    flags = ("-r", "-z", "--name-only", "--no-renames", "--ignore-submodules=none")
    listing = repository.ask_bytes("diff-tree", *flags, base, commit)
    if listing is None:
        raise RunError(Code.OVERLAY_REFUSED, "git cannot read the commit's tree.")
    if len(listing) == MAX_LISTING_BYTES:  # a change to any file could lie past the cut
        raise RunError(Code.OVERLAY_REFUSED, "The commit changes too many files to check.")
    changed = os.fsdecode(listing).split("\0")
    editable = [repository.prefix + path for path in challenge.editable]
    outside = [path for path in changed if path and not _within(path, editable)]
    _refuse([f"{path[:200]!a} is changed, but is not editable." for path in outside])


def lay_over(repository: Repository, challenge: Challenge, commit: str, target: Path) -> None:
    """Fill `target` with the checked-out submission/, its editable paths taken from `commit`."""
    folder = f"{repository.prefix}submission"
    editable = [repository.prefix + path for path in challenge.editable]
    source = repository.root / folder
    kept = []
    if folder not in editable and source.is_dir():
        names = trees.list_files(source, math.inf, skip=trees.LITTER)
        kept = [name for name in names if not _within(f"{folder}/{name}", editable)]

    with open_objects(repository) as objects:
        entries = list(_walk(objects, f"{commit}^{{tree}}", editable))
        _refuse_unsafe_entries(entries, kept_paths=[f"{folder}/{name}" for name in kept])
        files = {entry.path: entry for entry in entries if entry.mode != _FOLDER}
        if folder in files:
            _refuse([f"{folder!a} is a file, not a folder."])

        copy_as_committed(source, kept, target)
        room = challenge.limits.submission_mb * 1e6 - trees.disk_use(target)
        for path, entry in files.items():
            file = target / path.removeprefix(f"{folder}/")
            room -= _extract(objects, entry, file, room)


def _walk(objects: Objects, root: str, editable: Sequence[str]) -> Iterator[TreeEntry]:
    """Yield every entry in an editable path, or on the way to one."""
    litter = trees.LITTER - {".git"}  # that one is refused, and not passed over
    pending = [_PendingFolder(path="", id=root)]
    seen = 0
    while pending:
        folder = pending.pop()
        try:
            entries = objects.tree(folder.id, folder.path)
        except TooLargeError:
            raise RunError(Code.OVERLAY_REFUSED, f"{folder.path!a} has too many entries.") from None
        for entry in entries:
            path = entry.path
            seen += 1
            if seen > trees.MAX_ENTRIES or path.count("/") > trees.MAX_DEPTH:
                _refuse([f"{path[:200]!a} is past the limit on entries or on depth."])
            on_the_way = any(wanted.startswith(f"{path}/") for wanted in editable)
            if on_the_way and entry.mode != _FOLDER:
                _refuse([f"{path!a} is not a folder."])
            if entry.name.decode(errors="replace") in litter:
                continue
            if on_the_way or _within(path, editable):
                yield entry
                if entry.mode == _FOLDER:
                    pending.append(_PendingFolder(path=f"{path}/", id=entry.id))


def _refuse_unsafe_entries(entries: Sequence[TreeEntry], kept_paths: Sequence[str]) -> None:
    faults = []
    for entry in entries:
        if fault := _fault(entry):
            faults.append(f"{entry.path!a} {fault}.")
    faults += _collisions([entry.path for entry in entries], kept_paths)
    _refuse(faults)


def _fault(entry: TreeEntry) -> str | None:
    if entry.mode in _ODD_MODES:
        return _ODD_MODES[entry.mode]
    if entry.mode not in (_FOLDER, _FILE, _EXECUTABLE):
        return f"has the odd mode {entry.mode[:8].decode('latin-1')!a}"
    name = entry.name.decode(errors="surrogateescape")
    if (
        len(entry.name) > _MAX_NAME_BYTES
        or len(os.fsencode(entry.path)) > trees.MAX_PATH_BYTES
        or name in ("", ".", "..")
        or not name.isprintable()
        or re.search(r"[/\\]", name)
    ):
        return "has a name that is not safe to write"
    # A .gitattributes could hide a file from the diff that a maintainer reviews.
    if name.lower() in (".git", ".gitattributes", ".gitmodules"):
        return "would change how git treats the submission"
    return None


def _collisions(paths: Sequence[str], kept: Sequence[str]) -> Iterator[str]:
    """Find names that a Mac's file system, or a reviewer's eye, takes for one."""
    taken = {_folded(path): path for path in kept}
    for path in paths:
        folded = _folded(path)
        if folded in taken:
            yield f"{path!a} collides with {taken[folded]!a}."
        taken[folded] = path


def _folded(path: str) -> str:
    return unicodedata.normalize("NFKC", path).casefold()


def _extract(objects: Objects, entry: TreeEntry, target: Path, room: float) -> int:
    """Write a file that may take `room` bytes, and return its size."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with target.open("xb") as file:
            file.writelines(objects.blocks(entry.id, "blob", room))
    except TooLargeError:
        _refuse([f"{entry.path!a} takes the submission over limits.submission_mb."])
    target.chmod(0o755 if entry.mode == _EXECUTABLE else 0o644)
    return target.stat().st_size


def _within(path: str, editable: Sequence[str]) -> bool:
    return any(path == allowed or path.startswith(f"{allowed}/") for allowed in editable)


def _refuse(faults: Sequence[str]) -> None:
    if len(faults) > SHOWN_FAULTS:
        faults = [*faults[:SHOWN_FAULTS], f"And {len(faults) - SHOWN_FAULTS} more."]
    if faults:
        raise RunError(Code.OVERLAY_REFUSED, "\n".join(faults))
