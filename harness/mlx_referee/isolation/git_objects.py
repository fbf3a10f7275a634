"""Reads a stranger's commit from git's object store. Nothing is checked out, so no filter runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

from mlx_referee.errors import Code, RunError
from mlx_referee.isolation.git import MAX_LISTING_BYTES, GitError, Repository


@dataclass(frozen=True)
class TreeEntry:
    mode: bytes
    name: bytes
    id: str


class TooLargeError(Exception):
    pass


class Objects:
    def __init__(self, requests: IO[bytes], replies: IO[bytes]) -> None:
        self._requests, self._replies = requests, replies

    def blocks(self, name: str, kind: str, max_bytes: float) -> Iterator[bytes]:
        """An object's content. Read it to its end, or read nothing more."""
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
        """The entries as they are stored. `git ls-tree` would tidy an odd mode out of sight."""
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
