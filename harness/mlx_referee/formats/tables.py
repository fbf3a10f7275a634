"""Reads delimited tables as spreadsheets save them: any delimiter, titles and blank rows."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice

from mlx_referee.errors import DocumentError

DELIMITERS = ",;\t|"
HEADER_WITHIN_ROWS = 50
Columns = Callable[[str], str | None]
"""From a header cell to the name of the column, or None for one that is of no interest."""


def read_table(
    text: str, source: object, column_of: Columns, required: str
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each row's place in a delimited file, and its cells. Skip titles and blanks."""
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    found = _find_header(text, column_of, required)
    if found is None:
        raise DocumentError(
            source,
            f"has no header row with a {required} column in its first {HEADER_WITHIN_ROWS} lines."
            ' Add one, such as "question,answer", or for options "question,A,B,C,D,answer key".',
        )
    delimiter, skipped, body = found
    rows = _rows(body, delimiter, skipped, source)
    place, header = next(rows)
    names = [column_of(cell) for cell in header]
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise DocumentError(source, f"{place}: two columns could be the {twice}. Remove one.")
    if set(names) - {None} == {required} and any(
        cell.strip() and not column_of(cell) for cell in header
    ):
        raise DocumentError(
            source,
            f"{place}: only the {required} column is known. Name the answer's column"
            ' "answer", or remove the other columns.',
        )
    width = max(index for index, cell in enumerate(header) if cell.strip()) + 1
    needed = max(index for index, name in enumerate(names) if name) + 1

    for place, cells in rows:
        if not "".join(cells).strip() or [column_of(cell) for cell in cells] == names:
            continue
        if "".join(cells[width:]).strip():
            raise DocumentError(
                source,
                f"{place}: has more cells than the header has names. Name every column, and put"
                f" double quotes around a cell that holds {delimiter!r}.",
            )
        cells += [""] * (needed - len(cells))
        yield place, {name: cell for name, cell in zip(names, cells, strict=False) if name}


def read_bare_table(
    text: str, fits: Callable[[list[str]], bool]
) -> list[tuple[str, list[str]]] | None:
    """Return the rows of a table with no header, if some delimiter makes every one of them fit."""
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    for delimiter in DELIMITERS:
        rows = []
        with suppress(DocumentError):
            for place, cells in _rows(text, delimiter, 0, ""):
                while cells and not cells[-1].strip():
                    cells.pop()
                if cells and not fits(cells):
                    break
                rows += [(place, cells)] if cells else []
            else:
                return rows or None
    return None


def _find_header(text: str, column_of: Columns, required: str) -> tuple[str, int, str] | None:
    """Find the delimiter, the lines before the header, and the text from the header on.

    A title can be the single word "Questions", so the line with the most known columns wins.
    """
    best: tuple[int, str, int, int] | None = None
    for number, line in enumerate(islice(re.finditer(r".+\n?|\n", text), HEADER_WITHIN_ROWS)):
        for delimiter in DELIMITERS:
            start = io.StringIO(text[line.start() : line.start() + 20_000])
            cells = next(csv.reader(start, delimiter=delimiter, skipinitialspace=True), [])
            known = {column_of(cell) for cell in cells} - {None}
            if required in known and (best is None or len(known) > best[0]):
                best = (len(known), delimiter, number, line.start())
    return None if best is None else (best[1], best[2], text[best[3] :])


def _rows(
    body: str, delimiter: str, skipped: int, source: object
) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True, strict=True)
    row = skipped
    while True:
        row, line = row + 1, skipped + reader.line_num + 1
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
        yield place, cells
