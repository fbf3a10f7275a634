"""Unpacks a downloaded artifact without trusting its names, its sizes or its file types."""

import io
import stat
import zipfile
import zlib
from pathlib import Path

from mlx_referee.formats.public import kind_of
from mlx_referee.validation.artifact import MAX_ENTRIES, MAX_TOTAL_BYTES

MAX_ARCHIVE_BYTES = 16 << 20
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError)


def unpack(archive: bytes, folder: Path) -> str | None:
    """Returns why the archive is refused, if it is. Only allow-listed names are ever written."""
    if len(archive) > MAX_ARCHIVE_BYTES:
        return f"The archive is over {MAX_ARCHIVE_BYTES:,} bytes."
    try:
        with zipfile.ZipFile(io.BytesIO(archive)) as zipped:
            entries = zipped.infolist()
            if fault := _fault(entries):
                return fault
            for entry in entries:
                with zipped.open(entry) as file:
                    # One byte more, or a file that claims to be empty would skip its checksum.
                    (folder / entry.filename).write_bytes(file.read(entry.file_size + 1))
    except _DAMAGE:
        return "The archive is not a sound zip file."
    return None


def _fault(entries: list[zipfile.ZipInfo]) -> str | None:
    if len(entries) > MAX_ENTRIES or sum(entry.file_size for entry in entries) > MAX_TOTAL_BYTES:
        return "The archive unpacks to more than a public folder may hold."
    if len({entry.filename for entry in entries}) != len(entries):
        return "The archive holds a name twice."
    for entry in entries:
        if kind_of(entry.filename) is None:
            return "The archive holds a name that is not on the allow-list."
        if stat.S_IFMT(entry.external_attr >> 16) not in (0, stat.S_IFREG):
            return "The archive holds something that is not an ordinary file."
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            return "The archive uses a compression whose output cannot be bounded."
    return None
