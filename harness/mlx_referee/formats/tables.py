"""Reads delimited tables as spreadsheets save them: any delimiter, titles and blank rows."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, islice

from mlx_referee.errors import DocumentError
from mlx_referee.formats.parsing import FileRow

DELIMITERS = ",;\t|"
HEADER_WITHIN_ROWS = 50
_MAX_HEADER_CHARACTERS = 20_000
Columns = Callable[[str], str | None]
"""From a header cell to the name of the column, or None for one that is of no interest."""


@dataclass(frozen=True, kw_only=True)
class _HeaderLine:
    """A line that may be the header. `start` is its offset in the text."""

    delimiter: str
    lines_before: int
    start: int
    known_columns: int


def read_table(
    text: str, source: object, *, column_of: Columns, required: str
) -> Iterator[FileRow]:
    """Yield each row of a delimited file, with its cells by column. Skip titles and blanks."""
    _allow_cells_as_long_as(text)
    found = _find_header(text, column_of, required)
    if found is None:
        raise DocumentError(
            source,
            f"has no header row with a {required} column in its first {HEADER_WITHIN_ROWS} lines."
            ' Add one, such as "question,answer", or for options "question,A,B,C,D,answer key".',
        )
    rows = _rows(
        text[found.start :], source, delimiter=found.delimiter, lines_before=found.lines_before
    )
    place, header = next(rows)
    names = [column_of(cell) for cell in header]
    for name in names:
        if name and names.count(name) > 1:
            raise DocumentError(source, f"{place}: two columns could be the {name}. Remove one.")
    has_unknown_column = any(cell.strip() and not column_of(cell) for cell in header)
    if has_unknown_column and set(names) - {None} == {required}:
        raise DocumentError(
            source,
            f"{place}: only the {required} column is known. Name the answer's column"
            ' "answer", or remove the other columns.',
        )
    width = max(index for index, cell in enumerate(header) if cell.strip()) + 1
    needed = max(index for index, name in enumerate(names) if name) + 1

    for place, cells in rows:
        repeats_the_header = [column_of(cell) for cell in cells] == names
        if _is_blank(cells) or repeats_the_header:
            continue
        if not _is_blank(cells[width:]):
            raise DocumentError(
                source,
                f"{place}: has more cells than the header has names. Name every column, and put"
                f" double quotes around a cell that holds {found.delimiter!r}.",
            )
        cells += [""] * (needed - len(cells))
        named = {name: cell for name, cell in zip(names, cells, strict=False) if name}
        yield FileRow(place, named)


def read_bare_table(text: str, fits: Callable[[list[str]], bool]) -> list[FileRow] | None:
    """Return the rows of a table with no header, if some delimiter makes every one of them fit."""
    _allow_cells_as_long_as(text)
    for delimiter in DELIMITERS:
        rows = _rows_if_all_fit(text, delimiter, fits)
        if rows is not None:
            return rows or None
    return None


def _rows_if_all_fit(
    text: str, delimiter: str, fits: Callable[[list[str]], bool]
) -> list[FileRow] | None:
    rows = []
    try:
        for place, cells in _rows(text, source="", delimiter=delimiter):
            while cells and not cells[-1].strip():
                cells.pop()
            if not cells:
                continue
            if not fits(cells):
                return None
            rows.append(FileRow(place, cells))
    except DocumentError:
        return None
    return rows


def _allow_cells_as_long_as(text: str) -> None:
    csv.field_size_limit(max(len(text), csv.field_size_limit()))


def _is_blank(cells: list[str]) -> bool:
    return not "".join(cells).strip()


def _find_header(text: str, column_of: Columns, required: str) -> _HeaderLine | None:
    """Find the header among the first lines, and the delimiter that it uses.

    A title can be the single word "Questions", so the line with the most known columns wins.
    """
    possible = []
    first_lines = islice(re.finditer(r".+\n?|\n", text), HEADER_WITHIN_ROWS)
    for lines_before, line in enumerate(first_lines):
        start = line.start()
        for delimiter in DELIMITERS:
            stretch = io.StringIO(text[start : start + _MAX_HEADER_CHARACTERS])
            cells = next(csv.reader(stretch, delimiter=delimiter, skipinitialspace=True), [])
            known = {column_of(cell) for cell in cells} - {None}
            if required in known:
                header = _HeaderLine(
                    delimiter=delimiter,
                    lines_before=lines_before,
                    start=start,
                    known_columns=len(known),
                )
                possible.append(header)
    return max(possible, key=lambda header: header.known_columns, default=None)


def _rows(body: str, source: object, *, delimiter: str, lines_before: int = 0) -> Iterator[FileRow]:
    """Yield each row, as a list of cells."""
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True, strict=True)
    for row in count(lines_before + 1):
        line = lines_before + reader.line_num + 1
        place = f"row {row}" if row == line else f"row {row} (line {line})"
        try:
            cells = next(reader, None)
        except csv.Error:
            raise DocumentError(
                source,
                f"{place}: a double quote is not closed where its cell ends. Inside a quoted cell,"
                ' write " as "".',
            ) from None
        if cells is None:
            return
        yield FileRow(place, cells)
