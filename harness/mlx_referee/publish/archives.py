"""Opens a workflow artifact's zip file as hostile: a pull request's author may have made it."""

import io
import stat
import zipfile
import zlib
from collections.abc import Callable

from mlx_referee.formats.records import MAX_ARTIFACT_BYTES

MAX_ARCHIVE_BYTES = 16 << 20
MAX_FILE_BYTES = 16 << 20
MAX_ENTRIES = 1010
_BOUNDED_COMPRESSIONS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
"""With bzip2 or LZMA, zipfile inflates a whole block, however few bytes were asked for."""
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OverflowError, RuntimeError, ValueError)


class ArchiveError(Exception):
    """Why an archive is refused. It quotes nothing from the archive, so it may be published."""


def read_archive(
    archive: bytes, *, is_allowed: Callable[[str], bool] | None = None
) -> dict[str, bytes]:
    """Return each file's content by its name. No name leads out of the archive's own folder.

    With `is_allowed`, an archive that holds any other name is refused.
    """
    if len(archive) > MAX_ARCHIVE_BYTES:
        raise ArchiveError(f"The archive is over {MAX_ARCHIVE_BYTES:,} bytes.")
    try:
        with zipfile.ZipFile(io.BytesIO(archive)) as zipped:
            entries = zipped.infolist()
            _check_sizes(entries)
            _check_names([entry.filename for entry in entries], is_allowed)
            _check_types(entries)
            return {entry.filename: _read_entry(zipped, entry) for entry in entries}
    except _DAMAGE:
        raise ArchiveError("The archive is not a sound zip file.") from None


def _check_sizes(entries: list[zipfile.ZipInfo]) -> None:
    sizes = [entry.file_size for entry in entries]
    if (
        len(sizes) > MAX_ENTRIES
        or sum(sizes) > MAX_ARTIFACT_BYTES
        or any(size > MAX_FILE_BYTES for size in sizes)
    ):
        raise ArchiveError("The archive unpacks to more than an artifact may hold.")


def _check_names(names: list[str], is_allowed: Callable[[str], bool] | None) -> None:
    if len(set(names)) != len(names):
        raise ArchiveError("The archive holds a name twice.")
    for name in names:
        if is_allowed is not None and not is_allowed(name):
            raise ArchiveError("The archive holds a name that is not on the allow-list.")
        if name.startswith("/") or "\\" in name or ".." in name.split("/"):
            raise ArchiveError("The archive holds a name that leads out of its folder.")


def _check_types(entries: list[zipfile.ZipInfo]) -> None:
    for entry in entries:
        file_type = stat.S_IFMT(entry.external_attr >> 16)  # 0 if the archive does not say
        if file_type not in (0, stat.S_IFREG):
            raise ArchiveError("The archive holds something that is not an ordinary file.")
        if entry.compress_type not in _BOUNDED_COMPRESSIONS:
            raise ArchiveError("The archive uses a compression whose output cannot be bounded.")


def _read_entry(zipped: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    with zipped.open(entry) as file:
        # One byte more, or a file that claims to be empty would skip its checksum.
        return file.read(entry.file_size + 1)
