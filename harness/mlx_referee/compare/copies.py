"""Copies a side's files out, so that no work tree is touched and the copy stands alone."""

import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Set
from dataclasses import dataclass, field
from functools import partial
from itertools import dropwhile, islice
from pathlib import Path

from mlx_referee.compare.checkouts import check_out, clone
from mlx_referee.compare.links import LinkReader, destination_of, link_text
from mlx_referee.compare.sides import FolderSource, Ref, is_project
from mlx_referee.errors import UsageError
from mlx_referee.formats.text import neutralise
from mlx_referee.isolation.git import Repository, run_git
from mlx_referee.progress import Progress
from mlx_referee.storage import trees

MAX_FOLDER_BYTES = 4e9
MAX_FILES = 200_000
MAX_LINKED_DATA_BYTES = 32e6
"""How much a link brings besides code, if not all of it fits. It may well lead to models."""
_CODE = re.compile(r"\.(py[ix]?|so|dylib|a|metal(lib)?|c|cc|cpp|cu|cuh|h|hpp|mm?|rs)(\.[0-9]+)*$")


@dataclass
class LeftOut:
    """The files that a side's links lead to and that its copy lacks, each named from its link."""

    names: set[str] = field(default_factory=set)

    def refuse_if_missed(self, side: str, failure: str) -> None:
        """Keep a side from being blamed for a file that it was not given."""
        for name in sorted(self.names):
            if re.search(rf"[/'\"]{re.escape(name)}(?![\w/-])", failure):  # as the end of a path
                raise UsageError(
                    f"{side} needs {neutralise(name)!r}, which was left out of its copy: with all"
                    f" that its link leads to, the side is over {MAX_FOLDER_BYTES / 1e9:g} GB. Link"
                    " to only the files that it needs."
                )


def copy_out(
    source: FolderSource | Ref, target: Path, progress: Progress, left_out: LeftOut
) -> Path:
    """Put the side's files in `target`, and return the project's folder.

    That lies within `target` if it is to be built.
    """
    if isinstance(source, FolderSource):
        _copy_work_tree(source.path, target, progress, left_out)
        return target
    root = source.repository.root
    check_out(root, source.commit, target)
    _Copier(progress, left_out).adopt_checkout(root, target)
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
    copy_folder(project, alone, progress, left_out)
    return alone


def copy_folder(
    folder: Path,
    target: Path,
    progress: Progress,
    left_out: LeftOut,
    *,
    ignored: Collection[Path] = (),
) -> None:
    """Copy a folder. What a link leads to outside it is copied in that link's place."""
    target.mkdir(exist_ok=True)
    try:
        _Copier(progress, left_out).copy(folder.resolve(), target, ignored)
    except _TooLargeError:
        raise UsageError(
            f"{folder}: holds over {MAX_FOLDER_BYTES / 1e9:g} GB or {MAX_FILES:,} files. Name the"
            " engine's own folder, and keep models out of it."
        ) from None


def _copy_work_tree(folder: Path, target: Path, progress: Progress, left_out: LeftOut) -> None:
    if not is_project(folder):
        copy_folder(folder, target, progress, left_out)
        return
    repository = Repository.holding(folder)
    if repository and not repository.prefix:
        head = repository.resolve("HEAD")
        if head:
            clone(folder, head, target)
            run_git(target, "reset", "--quiet", head)
    copy_folder(folder, target, progress, left_out, ignored=_ignored(folder))


def _ignored(folder: Path) -> set[Path]:
    """List what git ignores: old builds and models, of which a new build needs none."""
    flags = ("--others", "--ignored", "--exclude-standard", "--directory", "-z")
    listing = Repository(folder, prefix="").ask("ls-files", *flags) or ""
    return {folder / name for name in listing.split("\0") if name}


class _TooLargeError(Exception):
    pass


@dataclass(frozen=True, kw_only=True)
class _Copied:
    """One part of a side's copy: its own files, or what one of its links led to."""

    original: Path
    copy: Path
    from_a_commit: bool = False
    """If so, what the copy lacks is not to be taken from the work tree."""


class _Copier:
    """Makes one copy, in which no link leads out.

    A build would follow such a link to files that the copy's digest does not cover, and a worker
    would find nothing there.
    """

    def __init__(self, progress: Progress, left_out: LeftOut) -> None:
        self._progress = progress
        self._left_out = left_out
        self._copied: list[_Copied] = []
        self._bytes_left = MAX_FOLDER_BYTES
        self._files_left = MAX_FILES

    def copy(self, original: Path, target: Path, ignored: Collection[Path] = ()) -> None:
        """Copy a folder. If it is too large, nothing of it is copied."""
        paths = _list_files(original, is_left_out=lambda path: path in ignored)
        self._copy_files(original, paths, target)

    def adopt_checkout(self, work_tree: Path, checkout: Path) -> None:
        """Mend the links in a checkout of one of `work_tree`'s commits."""
        links = [path for path in _files_under(checkout) if path.is_symlink()]
        texts = {link.relative_to(checkout): link.readlink() for link in links}
        part = _Copied(original=work_tree, copy=checkout, from_a_commit=True)
        read_link = partial(_committed_link_text, work_tree, texts)
        self._mend_links(part, names=texts.keys(), read_link=read_link)

    def _copy_files(self, original: Path, paths: Collection[Path], target: Path) -> None:
        size = _total_size(paths)
        if size > self._bytes_left or len(paths) > self._files_left:
            raise _TooLargeError
        self._bytes_left -= size
        self._files_left -= len(paths)
        names = sorted(path.relative_to(original) for path in paths)
        for name in names:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(original / name, target / name, follow_symlinks=False)
        self._mend_links(_Copied(original=original, copy=target), names=names, read_link=link_text)

    def _mend_links(self, part: _Copied, names: Collection[Path], read_link: LinkReader) -> None:
        """Replace each link among `names` that may lead out of its part."""
        self._copied.append(part)
        for name in names:
            link = part.copy / name
            if link.is_symlink() and not _stays_inside(part, name):
                link.unlink()
                if destination := destination_of(part.original / name, read_link):
                    self._replace(link, destination)

    def _replace(self, link: Path, destination: Path) -> None:
        """Put in a link's place what it led to, or a link to the copy that there is of that."""
        for part in self._copied:
            if destination.is_relative_to(part.original):
                copy = part.copy / destination.relative_to(part.original)
                was_left_out = os.path.lexists(destination) and not os.path.lexists(copy)
                if part.from_a_commit or not was_left_out:
                    link.symlink_to(os.path.relpath(copy, link.parent))
                    return
        if not _is_unreadable(destination):
            self._copy_linked(destination, link)

    def _copy_linked(self, destination: Path, link: Path) -> None:
        """Copy what a link leads to. If that does not fit, copy its code and its small files."""
        paths = _linked_files(destination)
        code = {path for path in paths if _CODE.search(path.name)}
        shown = repr(neutralise(str(destination)))
        is_all_listed = len(paths) <= MAX_FILES
        data = self._data_that_fits(paths, code=code) if is_all_listed else []
        try:
            if code and not is_all_listed:
                raise _TooLargeError
            self._copy_files(destination, [*code, *data], link)
        except _TooLargeError:  # without its code, the side would be blamed for failing
            raise UsageError(
                f"The link to {shown} brings code, and takes the side over"
                f" {MAX_FOLDER_BYTES / 1e9:g} GB or {MAX_FILES:,} files. Remove the link, or link"
                " to only the code that the side needs."
            ) from None
        left_out = set(paths).difference(code, data)
        if left_out:
            for path in left_out:
                self._left_out.names.add(str(link.name / path.relative_to(destination)))
            largest = neutralise(max(left_out, key=_size).name)
            self._progress.warn(
                f"The link to {shown} brings too much that is not code. Its largest files are left"
                f" out, such as {largest!r}."
            )

    def _data_that_fits(self, paths: Collection[Path], *, code: Set[Path]) -> list[Path]:
        """Choose which of a link's files to copy beside its code."""
        room = self._bytes_left - _total_size(code)
        if _total_size(paths) > self._bytes_left:
            room = min(room, MAX_LINKED_DATA_BYTES)
        files_left = self._files_left - len(code)
        return _smallest(set(paths) - code, room)[:files_left]


def _linked_files(destination: Path) -> list[Path]:
    if _is_source_folder(destination):
        return _list_files(destination, is_left_out=_is_unreadable)
    if destination.is_file():
        return [destination]
    return []


def _committed_link_text(work_tree: Path, texts: Mapping[Path, Path], path: Path) -> Path | None:
    """Read a link as the commit has it, whatever the work tree has there now."""
    if path.is_relative_to(work_tree):
        return texts.get(path.relative_to(work_tree))
    return link_text(path)


def _stays_inside(part: _Copied, name: Path) -> bool:
    """Say whether a link's own text is sure to lead to something else in its part of the copy."""
    text = (part.copy / name).readlink()
    after_leading_dots = dropwhile(lambda step: step == "..", text.parts)
    if ".." in after_leading_dots:
        return False  # what comes before it may be a link, whose parent is elsewhere
    led_to = Path(os.path.normpath(name.parent / text))
    if led_to.is_absolute() or led_to.parts[:1] == ("..",):
        return False
    return part.from_a_commit or os.path.lexists(part.copy / led_to)


def _smallest(paths: Collection[Path], room: float) -> list[Path]:
    """Choose as many files as fit, the smallest first."""
    chosen = []
    for path in sorted(paths, key=lambda path: (_size(path), path)):
        room -= _size(path)
        if room < 0:
            break
        chosen.append(path)
    return chosen


def _size(path: Path) -> int:
    return path.lstat().st_size


def _total_size(paths: Collection[Path]) -> int:
    return sum(_size(path) for path in paths)


def _is_unreadable(path: Path) -> bool:
    return not os.access(path, os.R_OK)


def _list_files(folder: Path, *, is_left_out: Callable[[Path], bool]) -> list[Path]:
    """List a folder's files, but stop as soon as there are more than MAX_FILES."""
    return list(islice(_files_under(folder, is_left_out), MAX_FILES + 1))


def _files_under(
    folder: Path, is_left_out: Callable[[Path], bool] = lambda _: False
) -> Iterator[Path]:
    """Yield files and links, without following any."""
    pending = [folder]
    while pending:
        for path in pending.pop().iterdir():
            if path.name in trees.LITTER or is_left_out(path):
                continue
            if path.is_symlink() or path.is_file():
                yield path
            elif _is_source_folder(path):
                pending.append(path)


def _is_source_folder(path: Path) -> bool:
    return path.is_dir() and not (path / "pyvenv.cfg").exists()
