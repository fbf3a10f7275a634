"""Lists, copies, digests and removes folders that a stranger may have filled."""

import errno
import hashlib
import json
import math
import os
import shutil
import stat
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path

from mlx_referee.errors import UsageError
from mlx_referee.interrupts import uninterrupted

MAX_ENTRIES = 100_000
MAX_DEPTH = 32
MAX_PATH_BYTES = 600
LITTER = frozenset({"__pycache__", ".git", ".DS_Store", ".mypy_cache", ".ruff_cache"})
"""What tools leave in a source folder. It is neither run nor part of a digest."""


class TreeError(UsageError):
    """A folder holds something other than ordinary files, or too much.

    It is the organiser's mistake, unless the caller knows that the folder is a submission's.
    """


def list_files(
    root: Path,
    max_bytes: float,
    *,
    skip: Collection[str] = (),
    hard_links: bool = True,
    link_targets: Collection[str] = (),
) -> list[str]:
    """List a tree's files by sorted relative name. Refuse whatever could point outside.

    A symbolic link that spells out one of the files in `link_targets` counts as that file.
    """
    try:
        return _list_files(
            root, max_bytes, skip=skip, hard_links=hard_links, link_targets=link_targets
        )
    except OSError as error:
        if error.errno not in (errno.ENAMETOOLONG, errno.EACCES):
            raise
        raise TreeError(f"a part of it cannot be read ({error.strerror})") from None


def _list_files(
    root: Path,
    max_bytes: float,
    *,
    skip: Collection[str],
    hard_links: bool,
    link_targets: Collection[str],
) -> list[str]:
    names = []
    total_bytes = 0
    entries = 0
    pending = [root]
    while pending:
        for path in pending.pop().iterdir():
            if path.name in skip:
                continue
            relative = path.relative_to(root)
            info = path.lstat()
            entries += 1
            if entries > MAX_ENTRIES or len(relative.parts) > MAX_DEPTH:
                raise TreeError(f"it has over {MAX_ENTRIES:,} entries or {MAX_DEPTH} levels")
            if len(os.fsencode(relative)) > MAX_PATH_BYTES:
                raise TreeError(f"it has a path of over {MAX_PATH_BYTES} bytes")
            if stat.S_ISLNK(info.st_mode) and str(path.readlink()) in link_targets:
                info = path.readlink().stat()
            elif fault := _fault(path, info, hard_links):
                raise TreeError(f"{relative.as_posix()!a} {fault}")
            if stat.S_ISDIR(info.st_mode):
                pending.append(path)
                continue
            names.append(relative.as_posix())
            total_bytes += info.st_size
            if total_bytes > max_bytes:
                raise TreeError(f"it holds more than the limit of {max_bytes:,.0f} bytes")
    return sorted(names)


def _fault(path: Path, info: os.stat_result, hard_links: bool) -> str | None:
    """Say why an entry may not be in a tree, or return None if it may."""
    if stat.S_ISLNK(info.st_mode):
        return "is a symbolic link"
    if stat.S_ISDIR(info.st_mode):
        return None if os.access(path, os.R_OK | os.X_OK) else "is not readable"
    if not stat.S_ISREG(info.st_mode):
        return "is not an ordinary file"
    if info.st_nlink > 1 and not hard_links:
        return "is a hard link"
    return None if os.access(path, os.R_OK) else "is not readable"


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_of(value: object) -> str:
    """Return the SHA-256 of a value as compact JSON with sorted keys."""
    text = json.dumps(value, separators=(",", ":"), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def files_digest(files: Mapping[str, Path]) -> str:
    return digest_of({name: file_sha256(path) for name, path in files.items()})


def tree_digest(root: Path, names: Collection[str]) -> str:
    return files_digest({name: root / name for name in names})


def folder_digest(root: Path) -> str:
    return tree_digest(root, list_files(root, math.inf, skip=LITTER))


def content_digest(root: Path, sha256: Callable[[Path], str] = file_sha256) -> str:
    """Identify all under a folder but git's own files. A link counts as its text."""
    contents: dict[str, object] = {}
    pending = [root]
    while pending:
        for path in pending.pop().iterdir():
            if path.name == ".git":
                continue
            name = path.relative_to(root).as_posix()
            mode = path.lstat().st_mode
            if stat.S_ISLNK(mode):
                contents[name] = str(path.readlink())
            elif stat.S_ISDIR(mode):
                pending.append(path)
            elif stat.S_ISREG(mode):
                is_executable = bool(mode & stat.S_IXUSR)
                contents[name] = [sha256(path), is_executable]
    return digest_of(contents)


def copy_files(source: Path, names: Collection[str], target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    for name in names:
        original = source / name
        copy = target / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(original, copy)
        if os.access(original, os.X_OK):
            copy.chmod(0o755)


def link_or_copy(source: Path, target: Path) -> None:
    """Give `target` its own name for a large file, so that the cache may drop `source`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)


def disk_use(root: Path) -> float:
    """Count the bytes under a changing folder, or return infinity if some cannot be."""
    total_bytes = 0
    entries = 0
    pending = [str(root)]
    while pending:
        folder = pending.pop()
        if not os.access(folder, os.R_OK | os.X_OK) and os.path.lexists(folder):
            return math.inf
        with suppress(OSError), os.scandir(folder) as children:
            for child in children:
                entries += 1
                if entries > MAX_ENTRIES:
                    return math.inf
                with suppress(FileNotFoundError):
                    if child.is_dir(follow_symlinks=False):
                        pending.append(child.path)
                    else:
                        total_bytes += child.stat(follow_symlinks=False).st_size
    return total_bytes


def remove_tree(root: Path) -> None:
    """Remove a folder, however deep a worker nested it and whatever permissions it took away."""
    if root.is_symlink() or not root.is_dir():
        root.unlink(missing_ok=True)
        return
    with uninterrupted():
        root.chmod(0o700)
        while children := list(root.iterdir()):
            for child in children:
                _remove_level(child, root)
        root.rmdir()


def _remove_level(path: Path, root: Path) -> None:
    """Remove one entry. Its subfolders move up to `root`, so that no path grows too long."""
    if not stat.S_ISDIR(path.lstat().st_mode):
        path.unlink()
        return
    path.chmod(0o700)
    for child in list(path.iterdir()):
        if stat.S_ISDIR(child.lstat().st_mode):
            child.chmod(0o700)
            child.rename(root / os.urandom(12).hex())
        else:
            child.unlink()
    path.rmdir()
