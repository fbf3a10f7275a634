"""What the reviewer may do: read the files of the inventory, and nothing else.

A path is only ever a key of that inventory, so there is no way to name another file. Every result
is JSON, so a file cannot pass its text off as the end of a result.
"""

import gzip
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from zipfile import ZipFile

from msgspec import Struct

from mlx_referee.contest.tracks.review import tensors
from mlx_referee.contest.tracks.review.files import File
from mlx_referee.storage.files import read_file_up_to

PAGE_CHARACTERS = 30_000
LINE_CHARACTERS = 2000
PAGE_FILES = 200
MAX_MATCHES = 50
READ_BYTES = 1 << 24
"""How far into one file the reviewer can read."""
SEARCH_BYTES = 1 << 26
"""How much one search covers."""
_LINE_NUMBER_CHARACTERS = 10
_BINARY_HEAD_BYTES = 1 << 12
_BINARY_LINE_BYTES = 64


# Each tool's name and docstring are sent to the reviewer.
class ListFiles(Struct, frozen=True, forbid_unknown_fields=True):
    """List the files whose path starts with `prefix`, skipping the first `skip`.

    Each has its size, its kind by content, its SHA-256, and what the referee observed about it.
    """

    prefix: str = ""
    skip: int = 0


class ReadFile(Struct, frozen=True, forbid_unknown_fields=True):
    """Read a page of numbered lines, from `line` on. Long lines are shown from `column` on.

    A gzip file is unpacked. The lines of a safetensors file are its tensors, of a zip its members,
    and of any other binary file its first bytes.
    """

    path: str
    line: int = 1
    column: int = 0


class SearchFiles(Struct, frozen=True, forbid_unknown_fields=True):
    """Find the lines that hold `text`, in any letter case, in the text files under `prefix`."""

    text: str
    prefix: str = ""


TOOLS = (ListFiles, ReadFile, SearchFiles)


class Workspace:
    """Runs the tools on an inventory. `opened` names the files that the server opened, if known."""

    def __init__(
        self, files: Iterable[File], paths: Mapping[str, Path], opened: frozenset[str] | None = None
    ) -> None:
        self._files = {file.name: file for file in files}
        self._paths = paths
        self._opened = opened

    def use(self, call: object) -> str:
        match call:
            case ListFiles(prefix, skip):
                result = self.listing(prefix, skip=max(skip, 0))
            case ReadFile(path, line, column) if path in self._files:
                result = self._page(path, first_line=max(line, 1), column=max(column, 0))
            case SearchFiles(text, prefix):
                result = self._search(text.lower(), prefix)
            case _:
                result = {"error": "There is no such file. Take a path from ListFiles."}
        return json.dumps(result)

    def listing(self, prefix: str = "", skip: int = 0) -> dict[str, object]:
        files = self._files_under(prefix)
        page = [self._listed(file) for file in files[skip : skip + PAGE_FILES]]
        return {"total": len(files), "files": page}

    def lines(self, name: str) -> list[str]:
        """Return what ReadFile shows, and what a citation must quote. An unknown file has none."""
        if name not in self._files:
            return []
        path = self._paths[name]
        if self._files[name].kind == "text":
            return _split_lines(read_file_up_to(path, READ_BYTES))
        return _lines_of_binary(path)

    def _files_under(self, prefix: str) -> list[File]:
        return [file for name, file in self._files.items() if name.startswith(prefix)]

    def _listed(self, file: File) -> dict[str, object]:
        return {
            "path": file.name,
            "bytes": file.size,
            "kind": file.kind,
            "sha256": file.sha256,
            "opened_by_the_server": None if self._opened is None else file.name in self._opened,
            "held_out_windows": file.windows,
            "not_inspected": file.obstacles,
        }

    def _page(self, name: str, *, first_line: int, column: int) -> dict[str, object]:
        lines = self.lines(name)
        end_column = column + LINE_CHARACTERS
        page = {}
        room = PAGE_CHARACTERS
        for number in range(first_line, len(lines) + 1):
            line = lines[number - 1]
            shown = line[column:end_column]
            if len(line) > end_column:
                shown += f" [cut: the line has {len(line)} characters]"
            page[number] = shown
            room -= len(shown) + _LINE_NUMBER_CHARACTERS
            if room < 0:
                break
        file = self._files[name]
        is_whole = file.kind == "text" and file.size <= READ_BYTES
        return {"lines": page, "line_count": len(lines), "these_are_the_whole_file": is_whole}

    def _search(self, text: str, prefix: str) -> dict[str, object]:
        """Search the smallest files first, and as many as fit in SEARCH_BYTES."""
        files = [file for file in self._files_under(prefix) if file.kind == "text"]
        searched = []
        room = SEARCH_BYTES
        for file in sorted(files, key=lambda file: file.size):
            room -= min(file.size, READ_BYTES)
            if room < 0:
                break
            searched.append(file.name)
        matches = list(islice(self._matches(text, searched), MAX_MATCHES + 1))
        return {
            "matches": matches[:MAX_MATCHES],
            "more_matches": len(matches) > MAX_MATCHES,
            "files_not_searched": len(files) - len(searched),
        }

    def _matches(self, text: str, names: Iterable[str]) -> Iterator[dict[str, object]]:
        for name in names:
            for number, line in enumerate(self.lines(name), start=1):
                column = line.lower().find(text)
                if column >= 0:
                    excerpt = line[max(column - 100, 0) : column + 200]
                    yield {"path": name, "line": number, "column": column, "text": excerpt}


def _lines_of_binary(path: Path) -> list[str]:
    """Show a file as safetensors, as gzip or as a zip, or else show its first bytes."""
    if described := tensors.describe(path):
        return described
    with suppress(OSError, EOFError, zlib.error), gzip.open(path) as unpacked:
        return _split_lines(unpacked.read(READ_BYTES))
    with suppress(*tensors.MALFORMED), tensors.BoundedFile(path) as raw:
        return [f"{member.filename} {member.file_size}" for member in ZipFile(raw).infolist()]
    head = read_file_up_to(path, _BINARY_HEAD_BYTES)
    starts = range(0, len(head), _BINARY_LINE_BYTES)
    return [repr(head[start : start + _BINARY_LINE_BYTES]) for start in starts]


def _split_lines(content: bytes) -> list[str]:
    """Split where Python does. A lone carriage return would hide code behind a comment."""
    text = content.decode(errors="replace").replace("\r\n", "\n").replace("\r", "\n")
    return text.removesuffix("\n").split("\n")
