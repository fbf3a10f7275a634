"""Reads the question files that organisers have: GPQA's CSV, tables, JSON and JSON Lines."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from mlx_referee.errors import DocumentError
from mlx_referee.formats.faults import MAX_FAULTS
from mlx_referee.formats.parsing import json_rows
from mlx_referee.formats.questions import MAX_QUESTIONS, Question, QuestionList, QuestionSet
from mlx_referee.formats.text import read_text, tidy
from mlx_referee.storage.trees import digest_of

LETTERS = "ABCDEFGHIJ"
INSTRUCTION = "Give the letter of the correct option, then its text."

_SPELLINGS = {
    "question": "question questions prompt questiontext",
    "answer": "answer answers correct correctanswer expectedresponse expectedanswer"
    " referenceanswer",
    "answer key": "answerkey",
    "id": "id recordid questionid",
    "domain": "domain highleveldomain",
    "subdomain": "subdomain",
    "options": "options choices",
    "incorrect answers": "incorrectanswers wronganswers distractors",
    "accepted responses": "acceptedresponses",
    "accepted token sequences": "acceptedtokensequences",
    **{
        f"incorrect answer {n}": f"incorrectanswer{n} wronganswer{n} incorrect{n}"
        f" wrong{n} distractor{n}"
        for n in range(1, 10)
    },
    **{
        f"option {letter}": f"{letter} option{letter} choice{letter} option{n} choice{n}".lower()
        for n, letter in enumerate(LETTERS, start=1)
    },
}
_FIELDS = {word: field for field, words in _SPELLINGS.items() for word in words.split()}
DELIMITERS = ",;\t|"
HEADER_WITHIN_ROWS = 50
Columns = Callable[[str], str | None]
"""From a header cell to the name of the column, or None for one that is of no interest."""


def read_questions(path: Path) -> QuestionList:
    """Read a question file. No fault quotes a cell, so a log never holds a hidden question."""
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise DocumentError(path, 'is a workbook. Save the sheet as "CSV UTF-8", and name that.')
    text = read_text(path, QuestionSet.MAX_BYTES)
    is_json = re.match(r'\s*(\{\s*["}]|\[\s*[]{])', text) or ".json" in path.suffix.lower()
    rows = (
        json_rows(text, path, "question", ("cases", "questions"))
        if is_json
        else read_table(text, path, field_of, "question")
    )

    questions: list[Question] = []
    faults: list[str] = []
    places: dict[tuple[str, str], str] = {}
    for number, (place, row) in enumerate(rows, start=1):
        if number > MAX_QUESTIONS:
            raise DocumentError(path, f"has over {MAX_QUESTIONS:,} questions. Use fewer.")
        try:
            question = question_from(row, number, tabular=not is_json)
        except RowError as error:
            faults.append(f"{place}: {error}")
            continue
        for key in (("question", question.prompt), ("id", question.id)):
            if places.setdefault(key, place) != place:
                faults.append(
                    f"{place}: has the same {key[0]} as {places[key]}. Change or remove one."
                )
        questions.append(question)
    if faults or not questions:
        raise DocumentError(path, *faults[:MAX_FAULTS] or ["holds no question. Add some."])
    return QuestionList(cases=tuple(questions))


class RowError(Exception):
    pass


def field_of(name: str) -> str | None:
    return _FIELDS.get(re.sub(r"[\W_]+", "", name.casefold())) if len(name) < 100 else None


def question_from(row: Any, number: int, tabular: bool) -> Question:
    fields = _fields(row)
    prompt, answer, key = (_text(fields, name) for name in ("question", "answer", "answer key"))
    if prompt is None:
        raise RowError("has no question. Fill it in, or remove the row.")
    if tabular and "answer" in fields and answer is key is None:
        # It may be a note under the table, or half of a question that lost its quotes.
        raise RowError("has no answer. Fill it in, or remove the row if it is not a question.")
    options, correct = _options(fields, prompt, answer, key)
    if options:
        listed = "\n".join(
            f"{letter}) {text}" for letter, text in zip(LETTERS, options, strict=False)
        )
        prompt = f"{prompt}\n\n{listed}\n\n{INSTRUCTION}"
        key, answer = (None, None) if correct is None else (LETTERS[correct], options[correct])
    question = {
        "id": _text(fields, "id") or f"q{number}",
        "prompt": prompt,
        "answer_key": key,
        "expected_response": answer,
        "accepted_responses": _list(fields, "accepted responses"),
        "accepted_token_sequences": _list(fields, "accepted token sequences"),
        "domain": _text(fields, "domain"),
        "subdomain": _text(fields, "subdomain"),
    }
    try:
        return msgspec.convert(question, Question, strict=False)
    except msgspec.ValidationError as error:
        raise RowError(f"{error}. Correct that value.") from None


def _fields(row: Any) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise RowError('must be an object, such as {"question": "...", "answer": "..."}.')
    fields: dict[str, Any] = {}
    for name, value in row.items():
        if (field := name if name in _SPELLINGS else field_of(name)) is None:
            continue
        if fields.setdefault(field, value) != value:
            raise RowError(f"two keys could be the {field}. Remove one.")
    return fields


def _text(fields: dict[str, Any], name: str) -> str | None:
    return _as_text(fields.get(name), name)


def _as_text(value: Any, name: str) -> str | None:
    if isinstance(value, list | dict):
        raise RowError(f"the {name} must be text.")
    if value is None:
        return None
    return tidy(value if isinstance(value, str) else json.dumps(value)) or None


def _list(fields: dict[str, Any], name: str) -> list[Any]:
    """A JSON list, which a table holds as text in one cell."""
    value = fields.get(name)
    if isinstance(value, str):
        try:
            value = msgspec.json.decode(value.strip() or "[]", type=list)
        except (msgspec.DecodeError, RecursionError):
            raise RowError(f"the {name} must be a JSON list, in square brackets.") from None
    if not isinstance(value, list | None):
        raise RowError(f"the {name} must be a list.")
    return value or []


def _options(
    fields: dict[str, Any], prompt: str, answer: str | None, key: str | None
) -> tuple[list[str], int | None]:
    """Return the options and the correct one. A file's order stays: one may cite another."""
    wrong = [text for n in range(1, 10) if (text := _text(fields, f"incorrect answer {n}"))]
    wrong += filter(None, (_as_text(item, "option") for item in _list(fields, "incorrect answers")))
    ordered = [_as_text(item, "option") for item in _list(fields, "options")]
    ordered = ordered or [_text(fields, f"option {letter}") for letter in LETTERS]
    while ordered and ordered[-1] is None:
        ordered.pop()
    if None in ordered or len(ordered) == 1 or len(ordered) > len(LETTERS):
        raise RowError(f"needs 2 to {len(LETTERS)} options, with no empty one between them.")
    if not wrong:
        options = list(filter(None, ordered))
        if options and key is None and answer in [str(n) for n in range(len(options) + 1)]:
            raise RowError(
                "its answer is a number that could be a position. Give its letter instead."
            )
        return options, _correct_option(options, answer, key) if options else None
    if ordered or answer is None:
        raise RowError("has incorrect answers, so it needs a correct answer and no other options.")
    if len(wrong) >= len(LETTERS):
        raise RowError(f"has more than {len(LETTERS)} options. Remove some.")
    if answer in wrong:
        raise RowError("its correct answer is also among the incorrect ones. Change one.")
    # Each option's place depends on the texts alone, not on the row, the file or the Python.
    options = sorted({answer, *wrong}, key=lambda option: digest_of([prompt, option]))
    return options, options.index(answer)


def _correct_option(options: list[str], answer: str | None, key: str | None) -> int | None:
    """Find the answer, a letter or a text, among options in the file's own order."""
    if (given := key or answer) is None:
        return None
    letters = list(LETTERS[: len(options)])
    named = {n for n, letter in enumerate(letters) if letter == given.strip("(). ").upper()}
    named |= {options.index(answer)} if answer is not None and answer in options else set()
    if not named:
        raise RowError("its answer is neither an option's letter nor an option's text. Give one.")
    if len(named) > 1:
        raise RowError(
            "its answer is one option's letter and another's text. Give only an answer key."
        )
    return named.pop()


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
            " Add one, such as: question,answer",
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
