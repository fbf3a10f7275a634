"""Copies a side's files out, so that no work tree is touched and the copy stands alone."""

import os
import shutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from mlx_referee.compare.checkouts import check_out, clone
from mlx_referee.compare.sides import Folder, Ref, is_project
from mlx_referee.errors import UsageError
from mlx_referee.formats.text import neutralise
from mlx_referee.isolation.git import Repository, run_git
from mlx_referee.progress import Progress
from mlx_referee.storage import trees

MAX_FOLDER_BYTES = 4e9
MAX_FILES = 200_000


def copy_out(source: Folder | Ref, target: Path, progress: Progress) -> Path:
    """Put the side's files in `target`, and return the project's folder.

    That lies within `target` if it is to be built.
    """
    if isinstance(source, Folder):
        _copy_work_tree(source.path, target, progress)
        return target
    root = source.repository.root
    check_out(root, source.commit, target)
    _Copier(progress).adopt_checkout(root, target)
    inside = source.path.relative_to(root)
    project = target / inside
    if not project.is_dir():
        raise UsageError(
            f"{source.given} has no folder {inside}. Name the library's folder with --repo, or"
            " check that commit out and give its folder as the side."
        )
    if project == target or is_project(project):
        return project
    # A worker sees only this folder, so its links to the rest of the commit must be followed too.
    alone = target.with_name(f"{target.name}-alone")
    copy_folder(project, alone, progress)
    return alone


def copy_folder(
    folder: Path, target: Path, progress: Progress, ignored: Collection[Path] = ()
) -> None:
    """Copy a folder. What a link leads to outside it is copied in that link's place."""
    target.mkdir(exist_ok=True)
    try:
        _Copier(progress).copy(folder.resolve(), target, ignored)
    except _TooLargeError:
        raise UsageError(
            f"{folder}: holds over {MAX_FOLDER_BYTES / 1e9:g} GB or {MAX_FILES:,} files. Name the"
            " engine's own folder, and keep models out of it."
        ) from None


def _copy_work_tree(folder: Path, target: Path, progress: Progress) -> None:
    if not is_project(folder):
        copy_folder(folder, target, progress)
        return
    repository = Repository.holding(folder)
    if repository and not repository.prefix and (head := repository.resolve("HEAD")):
        clone(folder, head, target)
        run_git(target, "reset", "--quiet", head)
    copy_folder(folder, target, progress, _ignored(folder))


def _ignored(folder: Path) -> set[Path]:
    """List what git ignores: old builds and models, of which a new build needs none."""
    flags = ("--others", "--ignored", "--exclude-standard", "--directory", "-z")
    listing = Repository(folder, "").ask("ls-files", *flags) or ""
    return {folder / name for name in listing.split("\0") if name}


class _TooLargeError(Exception):
    pass


@dataclass(frozen=True)
class _Copied:
    original: Path
    copy: Path
    from_a_commit: bool = False
    """If so, what the copy lacks is not to be taken from the work tree."""


class _Copier:
    """Makes one copy, in which no link leads out.

    A build would follow such a link to files that the copy's digest does not cover, and a worker
    would find nothing there.
    """

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._copied: list[_Copied] = []
        self._bytes_left = MAX_FOLDER_BYTES
        self._files_left = MAX_FILES

    def copy(self, original: Path, target: Path, ignored: Collection[Path] = ()) -> None:
        """Copy a file or a folder. If it is too large, nothing of it is copied."""
        names = [path.relative_to(original) for path in self._within_limits(original, ignored)]
        for name in names:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(original / name, target / name, follow_symlinks=False)
        self._mend_links(_Copied(original, target), names)

    def adopt_checkout(self, work_tree: Path, checkout: Path) -> None:
        """Mend the links in a checkout of one of `work_tree`'s commits."""
        names = [path.relative_to(checkout) for path in _files_under(checkout, ())]
        self._mend_links(_Copied(work_tree, checkout, from_a_commit=True), names)

    def _within_limits(self, original: Path, ignored: Collection[Path]) -> list[Path]:
        paths = []
        size = 0
        for path in _files_under(original, ignored) if original.is_dir() else [original]:
            paths.append(path)
            size += path.lstat().st_size
            if size > self._bytes_left or len(paths) > self._files_left:
                raise _TooLargeError
        self._bytes_left -= size
        self._files_left -= len(paths)
        return sorted(paths)

    def _mend_links(self, part: _Copied, names: Collection[Path]) -> None:
        self._copied.append(part)
        for name in names:
            link = part.copy / name
            if link.is_symlink() and not _stays_inside(part, name):
                text = link.readlink()
                link.unlink()
                self._replace(link, Path(os.path.realpath(part.original / name.parent / text)))

    def _replace(self, link: Path, destination: Path) -> None:
        """Put in a link's place what it led to, or a link to the copy that there is of that."""
        for part in self._copied:
            if destination.is_relative_to(part.original):
                copy = part.copy / destination.relative_to(part.original)
                was_left_out = os.path.lexists(destination) and not os.path.lexists(copy)
                if part.from_a_commit or not was_left_out:
                    link.symlink_to(os.path.relpath(copy, link.parent))
                    return
        try:
            if destination.is_file() or _is_source_folder(destination):
                self.copy(destination, link)
        except (_TooLargeError, PermissionError):  # such as a link to a folder of models
            self._progress.warn(
                f"A link to {neutralise(str(destination))!r} is left out, because that is too large"
                " to copy or cannot be read."
            )


def _stays_inside(part: _Copied, name: Path) -> bool:
    """Say whether a link's own text leads to something else in the same part of the copy."""
    led_to = Path(os.path.normpath(name.parent / (part.copy / name).readlink()))
    if led_to.is_absolute() or led_to.parts[:1] == ("..",):
        return False
    return part.from_a_commit or os.path.lexists(part.copy / led_to)


def _files_under(folder: Path, ignored: Collection[Path]) -> Iterator[Path]:
    """Yield files and links, without following any."""
    pending = [folder]
    while pending:
        for path in pending.pop().iterdir():
            if path.name in trees.LITTER or path in ignored:
                continue
            if path.is_symlink() or path.is_file():
                yield path
            elif _is_source_folder(path):
                pending.append(path)


def _is_source_folder(path: Path) -> bool:
    return path.is_dir() and not (path / "pyvenv.cfg").exists()
