"""Lays a commit's editable paths over the trusted submission, and refuses the rest by name."""

import math
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from mlx_referee.errors import Code, RunError, UsageError
from mlx_referee.formats.challenge import Challenge
from mlx_referee.isolation.checkout import copy_as_committed
from mlx_referee.isolation.git import MAX_LISTING_BYTES, GitError, Repository
from mlx_referee.storage import trees

SHOWN_FAULTS = 20
_FOLDER, _FILE, _EXECUTABLE = b"40000", b"100644", b"100755"
_ODD_MODES = {b"120000": "is a symbolic link", b"160000": "is a submodule"}


@dataclass(frozen=True)
class TreeEntry:
    mode: bytes
    name: bytes
    id: str


class TooLargeError(Exception):
    pass


class Objects:
    """Reads from git's object store. Nothing is checked out, so no filter runs."""

    def __init__(self, requests: IO[bytes], replies: IO[bytes]) -> None:
        self._requests, self._replies = requests, replies

    def blocks(self, name: str, kind: str, max_bytes: float) -> Iterator[bytes]:
        """Yield an object's content. Read it to its end, or read nothing more."""
        self._requests.write(f"{name}\n".encode())
        self._requests.flush()
        header = self._replies.readline().split()
        if len(header) == 3 and header[1].decode() != kind:
            raise RunError(Code.OVERLAY_REFUSED, f"The commit has {name} as a {kind}. It is none.")
        if len(header) != 3:
            raise GitError(f"The repository lacks the {kind} {name}. Fetch the whole commit.")
        if (left := int(header[2])) > max_bytes:
            raise TooLargeError
        while left and (block := self._replies.read(min(left, 1 << 20))):
            left -= len(block)
            yield block
        if self._replies.read(1) != b"\n":
            raise GitError(f"git could not read the {kind} {name}. Fetch the commit again.")

    def tree(self, name: str) -> list[TreeEntry]:
        """List the entries as stored. `git ls-tree` would tidy an odd mode out of sight."""
        raw, entries, start = b"".join(self.blocks(name, "tree", MAX_LISTING_BYTES)), [], 0
        while (end := raw.find(b"\0", start)) >= 0:
            mode, _, entry = raw[start:end].partition(b" ")
            entries.append(TreeEntry(mode, entry, raw[end + 1 : end + 21].hex()))
            start = end + 21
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
    changed = repository.ask("diff-tree", *flags, base, commit)
    if changed is None:
        raise RunError(Code.OVERLAY_REFUSED, "git cannot read the commit's tree.")
    editable = [repository.prefix + path for path in challenge.editable]
    outside = [path for path in changed.split("\0") if path and not _within(path, editable)]
    _refuse([f"{path[:200]!a} is changed, but is not editable." for path in outside])


def lay_over(repository: Repository, challenge: Challenge, commit: str, target: Path) -> None:
    """Fill `target` with the checked-out submission/, its editable paths taken from `commit`."""
    folder = f"{repository.prefix}submission"
    editable = [repository.prefix + path for path in challenge.editable]
    source, kept = repository.root / folder, []
    if folder not in editable and source.is_dir():
        names = trees.list_files(source, math.inf, skip=trees.LITTER)
        kept = [name for name in names if not _within(f"{folder}/{name}", editable)]

    with open_objects(repository) as objects:
        entries = list(_walk(objects, f"{commit}^{{tree}}", editable))
        files = {path: entry for path, entry in entries if entry.mode != _FOLDER}
        faults = [f"{path!a} {why}." for path, entry in entries if (why := _fault(path, entry))]
        paths = [path for path, _ in entries]
        _refuse([*faults, *_collisions(paths, [f"{folder}/{name}" for name in kept])])
        if folder in files:
            _refuse([f"{folder!a} is a file, not a folder."])

        copy_as_committed(source, kept, target)
        room = challenge.limits.submission_mb * 1e6 - trees.disk_use(target)
        for path, entry in files.items():
            room -= _extract(objects, entry, path, target / path.removeprefix(f"{folder}/"), room)


def _walk(objects: Objects, root: str, editable: Sequence[str]) -> Iterator[tuple[str, TreeEntry]]:
    """Yield every entry in an editable path, or on the way to one."""
    pending, seen = [("", root)], 0
    while pending:
        above, tree = pending.pop()
        try:
            entries = objects.tree(tree)
        except TooLargeError:
            raise RunError(Code.OVERLAY_REFUSED, f"{above!a} has too many entries.") from None
        for entry in entries:
            path = above + entry.name.decode(errors="surrogateescape")
            seen += 1
            if seen > trees.MAX_ENTRIES or path.count("/") > trees.MAX_DEPTH:
                _refuse([f"{path[:200]!a} is past the limit on entries or on depth."])
            on_the_way = any(wanted.startswith(f"{path}/") for wanted in editable)
            litter = entry.name.decode(errors="replace") in trees.LITTER - {".git"}
            if on_the_way and entry.mode != _FOLDER:
                _refuse([f"{path!a} is not a folder."])
            if (on_the_way or _within(path, editable)) and not litter:
                yield path, entry
                if entry.mode == _FOLDER:
                    pending.append((f"{path}/", entry.id))


def _fault(path: str, entry: TreeEntry) -> str | None:
    if entry.mode not in (_FOLDER, _FILE, _EXECUTABLE):
        return _ODD_MODES.get(entry.mode, f"has the odd mode {entry.mode[:8].decode('latin-1')!a}")
    name = entry.name.decode(errors="surrogateescape")
    too_long = len(entry.name) > 200 or len(os.fsencode(path)) > trees.MAX_PATH_BYTES
    if name in ("", ".", "..") or too_long or not name.isprintable() or re.search(r"[/\\]", name):
        return "has a name that is not safe to write"
    # A .gitattributes could hide a file from the diff that a maintainer reviews.
    if name.lower() in (".git", ".gitattributes", ".gitmodules"):
        return "would change how git treats the submission"
    return None


def _collisions(paths: Sequence[str], kept: Sequence[str]) -> Iterator[str]:
    """Find names that a Mac's file system, or a reviewer's eye, takes for one."""
    taken = {_folded(path): path for path in kept}
    for path in paths:
        if (folded := _folded(path)) in taken:
            yield f"{path!a} collides with {taken[folded]!a}."
        taken[folded] = path


def _folded(path: str) -> str:
    return unicodedata.normalize("NFKC", path).casefold()


def _extract(objects: Objects, entry: TreeEntry, path: str, target: Path, room: float) -> int:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with target.open("xb") as file:
            file.writelines(objects.blocks(entry.id, "blob", room))
    except TooLargeError:
        _refuse([f"{path!a} takes the submission over limits.submission_mb."])
    target.chmod(0o755 if entry.mode == _EXECUTABLE else 0o644)
    return target.stat().st_size


def _within(path: str, editable: Sequence[str]) -> bool:
    return any(path == allowed or path.startswith(f"{allowed}/") for allowed in editable)


def _refuse(faults: Sequence[str]) -> None:
    if len(faults) > SHOWN_FAULTS:
        faults = [*faults[:SHOWN_FAULTS], f"And {len(faults) - SHOWN_FAULTS} more."]
    if faults:
        raise RunError(Code.OVERLAY_REFUSED, "\n".join(faults))
