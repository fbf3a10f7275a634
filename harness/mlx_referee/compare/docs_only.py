"""Says whether a pull request changes only documents, so that there is nothing to compare.

The compare action asks git before it installs anything, so this needs only the standard library.
The job that sets the status believes none of that, and asks GitHub.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from mlx_referee.isolation.git import MAX_LISTING_BYTES, Repository

MAX_FILES = 300
"""GitHub lists no more of a diff, so a list that long may hide code."""
_DOCUMENT = re.compile(
    r".+\.(md|rst|adoc|png|jpe?g|gif|svg|webp)|(LICENSE|NOTICE|AUTHORS)(\.txt)?|CITATION\.cff"
)
"""A .txt may be a build's requirements, a CMake file or a tokenizer's merges."""
_PULL_REQUEST = re.compile(r"[0-9a-f]{40}\.\.\.(?P<head>[0-9a-f]{40})")
_PLAIN_MODES = {"000000", "100644"}
_LINK_MODE = "120000"


def are_all_documents(paths: Sequence[str]) -> bool:
    """`paths` has both names of a file that was renamed."""
    return 0 < len(paths) < MAX_FILES and all(map(_is_a_document, paths))


def changes_only_documents(folder: Path, base: str, head: str) -> bool:
    """Judge the compare action's own sides. For any others, and in any doubt, say no."""
    span = _PULL_REQUEST.fullmatch(base)
    repository = Repository.holding(folder)
    if span is None or span["head"] != head or repository is None:
        return False
    fields = _listing(
        repository, "diff", "--raw", "-z", "--no-renames", "--ignore-submodules=none", base, "--"
    )
    if fields is None:
        return False
    modes = {mode for change in fields[::2] for mode in change.removeprefix(":").split()[:2]}
    if not modes <= _PLAIN_MODES or not are_all_documents(fields[1::2]):
        return False
    return not _code_may_link_to_a_document(repository, head)


def _is_a_document(path: str) -> bool:
    return _DOCUMENT.fullmatch(path.rpartition("/")[2]) is not None


def _code_may_link_to_a_document(repository: Repository, commit: str) -> bool:
    entries = _listing(repository, "ls-tree", "-r", "-z", commit)
    if entries is None:
        return True
    for entry in entries:
        description, _, path = entry.partition("\t")
        mode, _, blob = description.split()
        if mode == _LINK_MODE and not _is_a_document(path):
            target = repository.ask("cat-file", "blob", blob)
            if target is None or _is_a_document(target):
                return True
    return False


def _listing(repository: Repository, *arguments: str) -> list[str] | None:
    """Return the fields that git prints, or None if it fails or is cut off."""
    printed = repository.ask_bytes(*arguments)
    if printed is None or len(printed) >= MAX_LISTING_BYTES:
        return None
    return printed.decode(errors="replace").split("\0")[:-1]
