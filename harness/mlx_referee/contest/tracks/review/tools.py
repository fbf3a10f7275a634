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

PAGE_CHARACTERS, LINE_CHARACTERS, PAGE_FILES, MAX_MATCHES = 30_000, 2000, 200, 50
READ_BYTES, SEARCH_BYTES = 1 << 24, 1 << 26
"""How far into one file the reviewer can read, and how much one search covers."""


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
    def __init__(
        self, files: Iterable[File], paths: Mapping[str, Path], opened: frozenset[str] | None = None
    ) -> None:
        self._files = {file.name: file for file in files}
        self._paths, self._opened = paths, opened

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def use(self, call: object) -> str:
        match call:
            case ListFiles(prefix, skip):
                result = self.listing(prefix, max(skip, 0))
            case ReadFile(path, line, column) if path in self:
                result = self._page(path, max(line, 1), max(column, 0))
            case SearchFiles(text, prefix):
                result = self._search(text.lower(), prefix)
            case _:
                result = {"error": "There is no such file. Take a path from ListFiles."}
        return json.dumps(result)

    def listing(self, prefix: str = "", skip: int = 0) -> dict[str, object]:
        files = [file for name, file in self._files.items() if name.startswith(prefix)]
        page = [self._entry(file) for file in files[skip : skip + PAGE_FILES]]
        return {"total": len(files), "files": page}

    def lines(self, name: str) -> list[str]:
        """Return what ReadFile shows, and what a citation must quote."""
        file, path = self._files[name], self._paths[name]
        if file.kind == "text":
            return _lines(read_file_up_to(path, READ_BYTES))
        if described := tensors.describe(path):
            return described
        with suppress(OSError, EOFError, zlib.error), gzip.open(path) as unpacked:
            return _lines(unpacked.read(READ_BYTES))
        with suppress(*tensors.MALFORMED), tensors.BoundedFile(path) as raw:
            return [f"{item.filename} {item.file_size}" for item in ZipFile(raw).infolist()]
        head = read_file_up_to(path, 1 << 12)
        return [repr(head[start : start + 64]) for start in range(0, len(head), 64)]

    def _entry(self, file: File) -> dict[str, object]:
        return {
            "path": file.name,
            "bytes": file.size,
            "kind": file.kind,
            "sha256": file.sha256,
            "opened_by_the_server": None if self._opened is None else file.name in self._opened,
            "held_out_windows": file.windows,
            "not_inspected": file.obstacles,
        }

    def _page(self, name: str, first: int, column: int) -> dict[str, object]:
        lines, page, room = self.lines(name), {}, PAGE_CHARACTERS
        for number in range(first, len(lines) + 1):
            line, end = lines[number - 1], column + LINE_CHARACTERS
            more = f" [cut: the line has {len(line)} characters]" if len(line) > end else ""
            page[number] = line[column:end] + more
            if (room := room - len(page[number]) - 10) < 0:
                break
        whole = self._files[name].kind == "text" and self._files[name].size <= READ_BYTES
        return {"lines": page, "line_count": len(lines), "these_are_the_whole_file": whole}

    def _search(self, text: str, prefix: str) -> dict[str, object]:
        files = [f for f in self._files.values() if f.kind == "text" and f.name.startswith(prefix)]
        searched, room = [], SEARCH_BYTES
        for file in sorted(files, key=lambda file: file.size):
            if (room := room - min(file.size, READ_BYTES)) >= 0:
                searched.append(file.name)

        def matches() -> Iterator[dict[str, object]]:
            for name in searched:
                for number, line in enumerate(self.lines(name), start=1):
                    if (at := line.lower().find(text)) >= 0:
                        near = line[max(at - 100, 0) : at + 200]
                        yield {"path": name, "line": number, "column": at, "text": near}

        found = list(islice(matches(), MAX_MATCHES + 1))
        return {
            "matches": found[:MAX_MATCHES],
            "more_matches": len(found) > MAX_MATCHES,
            "files_not_searched": len(files) - len(searched),
        }


def _lines(content: bytes) -> list[str]:
    """Split where Python does. A lone carriage return would hide code behind a comment."""
    text = content.decode(errors="replace").replace("\r\n", "\n").replace("\r", "\n")
    return text.removesuffix("\n").split("\n")
