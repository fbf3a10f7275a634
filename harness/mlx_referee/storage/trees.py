"""Lists, copies, digests and removes folders that a stranger may have filled."""

import errno
import hashlib
import json
import math
import os
import shutil
import stat
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from mlx_referee.errors import RefereeError, RefereeWarning, UsageError
from mlx_referee.interrupts import uninterrupted

MAX_ENTRIES = 100_000
MAX_DEPTH = 32
MAX_PATH_BYTES = 600
LITTER = frozenset({"__pycache__", ".git", ".DS_Store", ".mypy_cache", ".ruff_cache"})
"""What tools leave in a source folder. It is neither run nor part of a digest."""
_SHORT_PATH_BYTES = 200
"""While a tree is removed, a folder that lies deeper moves up, so that no path grows too long."""


class TreeError(UsageError):
    """A folder holds something other than ordinary files, or too much.

    It is the organiser's mistake, unless the caller knows that the folder is a submission's.
    """


class LeftoverError(RefereeError, OSError):
    """What is in a place that is needed can be neither removed nor moved."""


class LeftoverWarning(RefereeWarning):
    """Something could not be removed, and the command goes on without that."""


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
    pending = [(root, "")]
    while pending:
        folder, prefix = pending.pop()
        for path in folder.iterdir():
            if path.name == ".git":
                continue
            name = prefix + path.name
            mode = path.lstat().st_mode
            if stat.S_ISLNK(mode):
                contents[name] = str(path.readlink())
            elif stat.S_ISDIR(mode):
                pending.append((path, f"{name}/"))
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
        if _is_sealed_by_macos(folder):
            continue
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


def _is_sealed_by_macos(folder: str) -> bool:
    """Say whether it is Foundation's own folder, which nobody may list.

    The error tells it from one whose permissions a worker took away, which gives EACCES.
    """
    if folder.endswith("/TemporaryItems"):
        try:
            os.scandir(folder).close()
        except OSError as error:
            return error.errno == errno.EPERM
    return False


def remove_tree(root: Path) -> bool:
    """Remove a folder or a file whose name is needed again. Say whether all of it went.

    What cannot be removed moves to `leftovers_of(root)`, with a warning. The next call tries again.
    """
    leftovers = leftovers_of(root)
    with uninterrupted():
        reason = _remove(root)
        if reason is not None:
            try:
                leftovers.mkdir(mode=0o700, exist_ok=True)
                root.rename(leftovers / _new_name())
            except OSError:
                with suppress(OSError):
                    leftovers.rmdir()
                raise LeftoverError(_leftover_text(root, reason)) from None
        discard(leftovers)
    return reason is None


def leftovers_of(root: Path) -> Path:
    """Name a folder beside `root`, since a move cannot leave its disk."""
    return root.with_name(f".{root.name}.left")


def discard(root: Path) -> bool:
    """Remove what can be of a folder or a file, and warn of the rest. Say whether all went."""
    reason = _remove(root)
    if reason is not None:
        warn_of_leftover(root, reason)
    return reason is None


def warn_of_leftover(root: Path, reason: str) -> None:
    warnings.warn(_leftover_text(root, reason), LeftoverWarning, stacklevel=2)


def _leftover_text(root: Path, reason: str) -> str:
    """Name nothing within `root`: a worker that saw hidden data may have chosen those names."""
    return (
        f"{root} could not be removed ({reason}). If a run had hidden data, some may still be in"
        " it. Remove it by hand."
    )


def _remove(root: Path) -> str | None:
    """Remove all that can be, however deep a worker nested it and whatever it locked.

    Return why something is left, or None if nothing is.
    """
    reasons: list[str] = []
    pending = [root]
    folders = []
    with uninterrupted():
        while pending:
            path = pending.pop()
            with _noting_failure(reasons):
                info = path.lstat()
                is_folder = stat.S_ISDIR(info.st_mode)
                if is_folder and info.st_dev != root.lstat().st_dev:
                    reasons.append("another disk is mounted in it")  # whose files are not ours
                    continue
                _unlock(path, info)
                if not is_folder:
                    path.unlink()
                    continue
                if len(os.fsencode(path.relative_to(root))) > _SHORT_PATH_BYTES:
                    path = path.rename(root / _new_name())
                folders.append(path)
                pending += path.iterdir()
        for folder in reversed(folders):
            with _noting_failure(reasons):
                folder.rmdir()
    return reasons[0] if reasons else None


@contextmanager
def _noting_failure(reasons: list[str]) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        pass  # it is not there
    except OSError as error:
        reasons.append(str(error.strerror))


def _unlock(path: Path, info: os.stat_result) -> None:
    """Undo what its owner can do to keep it: a folder's permissions, and macOS's flags."""
    with suppress(OSError):  # removing it may work all the same
        if sys.platform == "darwin" and info.st_flags:
            os.lchflags(path, 0)
        if stat.S_ISDIR(info.st_mode):
            path.chmod(0o700)


def _new_name() -> str:
    return os.urandom(12).hex()
