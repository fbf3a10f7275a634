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

CUDA = "cuda"
_MOST_CUDA_FILE_BYTES = 2e6
_MOST_CACHE_BYTES = 2e9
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


def add(archive: Path, folders: KernelFolders, most_bytes: float) -> None:
    """Add a worker's files to an archive. If the two are too large together, the worker's stay."""
    found = _files_in(folders, most_bytes)
    with suppress(OSError), area_lock("kernels"):  # without it, later workers only compile again
        held = _read(archive)
        files = held | found
        if _size(files) > most_bytes:
            files = found
        if files != held or not archive.exists():
            write_atomically(archive, _zipped(files))
        archive.parent.touch()


def drop(archive: Path) -> None:
    with area_lock("kernels"):
        archive.unlink(missing_ok=True)


def _files_in(folders: KernelFolders, most_bytes: float) -> _Files:
    """Pass over a folder that is too large, or has anything but ordinary files."""
    files: _Files = {}
    for name, folder in folders.items():
        if folder.is_symlink() or not folder.is_dir():
            continue
        with suppress(TreeError, OSError):
            sizes = {each: (folder / each).stat().st_size for each in list_files(folder, math.inf)}
            if name == CUDA:
                sizes = _without_second_copies(sizes)
            if _size(files) + sum(sizes.values()) <= most_bytes:
                files |= {f"{name}/{each}": (folder / each).read_bytes() for each in sizes}
    return {name: content for name, content in files.items() if name.isprintable()}


def _without_second_copies(sizes: Mapping[str, int]) -> dict[str, int]:
    """Leave out large files. CUDA stores each of MLX's kernels again, with all its headers."""
    return {name: size for name, size in sizes.items() if size <= _MOST_CUDA_FILE_BYTES}


def _read(archive: Path, but: Container[str] = ()) -> _Files:
    """One that is missing or damaged has no files."""
    try:
        with zipfile.ZipFile(archive) as opened:
            return {name: opened.read(name) for name in opened.namelist() if name not in but}
    except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error):
        return {}


def _zipped(files: _Files) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def _size(files: _Files) -> int:
    return sum(map(len, files.values()))
