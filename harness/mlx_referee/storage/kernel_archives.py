"""Stores compiled kernels in zip files, whose checksums show any damage."""

import io
import math
import zipfile
import zlib
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from mlx_referee.storage.cache import area_lock, cache_area, keep_bytes
from mlx_referee.storage.files import write_atomically
from mlx_referee.storage.trees import TreeError, digest_of, list_files

KernelFolders = Mapping[str, Path]
"""Where a worker keeps what it compiles, by names that are the same for every worker."""

MLX = "mlx"
CUDA = "cuda"
_MOST_CUDA_FILE_BYTES = 5e5
_MOST_CACHE_BYTES = 2e9
_DAMAGE = (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error)
_Files = dict[str, bytes]


def lasting_archive(identity: object) -> Path:
    """Return the cache's archive for kernels of this origin. It may not exist yet."""
    with area_lock("kernels"):
        keep_bytes("kernels", _MOST_CACHE_BYTES)
    return cache_area("kernels") / digest_of(identity) / "kernels.zip"


def unpack(archives: Sequence[Path], folders: KernelFolders, most_bytes: float) -> None:
    """Write out as many of the archives as fit. Where two have a file, the first one's stands."""
    files: _Files = {}
    for archive in dict.fromkeys(archives):
        with_more = files | _read(archive, but=files)
        if _size(with_more) <= most_bytes:
            files = with_more
    for name, content in files.items():
        folder, _, rest = name.partition("/")
        if folder in folders:
            path = folders[folder] / rest
            path.parent.mkdir(parents=True, exist_ok=True)
            # A worker that is used again may have it mapped, and would crash if it were rewritten.
            if not path.exists():
                path.write_bytes(content)


def add(
    archive: Path, folders: KernelFolders, most_bytes: float, beside: Sequence[Path] = ()
) -> None:
    """Add a worker's files to an archive, but for those that the archives `beside` it have.

    If the archive's and the worker's are too large together, the worker's stay.
    """
    elsewhere = {entry for other in beside for entry in _listing(other)}
    with suppress(OSError):  # without it, later workers only compile again
        paths = {
            name: path
            for name, path in _paths_in(folders, most_bytes).items()
            if (name, path.stat().st_size) not in elsewhere
        }
        # Most workers have nothing new, and those need not queue for the lock.
        if not (archive.exists() and paths.keys() <= _read(archive).keys()):
            found = {name: path.read_bytes() for name, path in paths.items()}
            _add_files(archive, found, most_bytes)
        archive.parent.touch()


def _add_files(archive: Path, found: _Files, most_bytes: float) -> None:
    with area_lock("kernels"):
        held = _read(archive)
        files = held | found
        if _size(files) > most_bytes:
            files = found
        if files != held or not archive.exists():
            write_atomically(archive, _zipped(files))


def leave_mark(folders: KernelFolders, mark: str) -> None:
    """Put an empty file among a worker's kernels, which is kept and lost with them."""
    write_atomically(folders[MLX] / mark, b"")


def has_mark(archive: Path, mark: str) -> bool:
    return (f"{MLX}/{mark}", 0) in _listing(archive)


def drop(archive: Path) -> None:
    with area_lock("kernels"):
        archive.unlink(missing_ok=True)


def _paths_in(folders: KernelFolders, most_bytes: float) -> dict[str, Path]:
    """Pass over a folder that is too large, or has anything but ordinary files."""
    paths: dict[str, Path] = {}
    bytes_left = most_bytes
    for name, folder in folders.items():
        if folder.is_symlink() or not folder.is_dir():
            continue
        with suppress(TreeError, OSError):
            sizes = {each: (folder / each).stat().st_size for each in list_files(folder, math.inf)}
            if name == CUDA:
                sizes = _without_second_copies(sizes)
            if sum(sizes.values()) <= bytes_left:
                bytes_left -= sum(sizes.values())
                paths |= {f"{name}/{each}": folder / each for each in sizes}
    return {name: path for name, path in paths.items() if name.isprintable()}


def _without_second_copies(sizes: Mapping[str, int]) -> dict[str, int]:
    """Leave out large files. cuDNN's kernels are small, and MLX's are in its own folder too."""
    return {name: size for name, size in sizes.items() if size <= _MOST_CUDA_FILE_BYTES}


def _read(archive: Path, but: Container[str] = ()) -> _Files:
    """One that is missing or damaged has no files."""
    try:
        with zipfile.ZipFile(archive) as opened:
            return {name: opened.read(name) for name in opened.namelist() if name not in but}
    except _DAMAGE:
        return {}


def _listing(archive: Path) -> list[tuple[str, int]]:
    """Give each file's name and size."""
    try:
        with zipfile.ZipFile(archive) as opened:
            return [(each.filename, each.file_size) for each in opened.infolist()]
    except _DAMAGE:
        return []


def _zipped(files: _Files) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def _size(files: _Files) -> int:
    return sum(map(len, files.values()))
