"""Reads the question files that organisers have: GPQA, MMLU, ARC, and plain tables or JSON."""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from mlx_referee.errors import DocumentError
from mlx_referee.formats.faults import MAX_FAULTS
from mlx_referee.formats.input_warnings import left_out, listed, warn
from mlx_referee.formats.parquet import is_parquet, parquet_rows
from mlx_referee.formats.parsing import FileRow, is_intact, json_rows
from mlx_referee.formats.questions import MAX_QUESTIONS, Question, QuestionList, QuestionSet
from mlx_referee.formats.tables import read_bare_table, read_table
from mlx_referee.formats.text import read_text, tidy
from mlx_referee.storage.trees import digest_of

LETTERS = "ABCDEFGHIJ"
INSTRUCTION = "Give the letter of the correct option, then its text."

_SPELLINGS = {
    "question": "question questions prompt questiontext questionstem",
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
_MMLU_COLUMNS = ("question", "option A", "option B", "option C", "option D", "answer key")
_START_OF_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*[]{])')


class RowError(Exception):
    """What is wrong with one row, in words that do not quote it."""


@dataclass(frozen=True, kw_only=True)
class _QuestionFile:
    rows: Iterable[FileRow]
    is_delimited: bool


@dataclass(frozen=True)
class _PlacedQuestion:
    place: str
    question: Question


@dataclass(frozen=True, kw_only=True)
class _Options:
    """A question's options, if it has any, and the index of the correct one, if that is given."""

    texts: list[str]
    correct: int | None


@dataclass(frozen=True, kw_only=True)
class _LabelledOptions:
    labels: list[Any]
    texts: list[Any]


def read_questions(
    path: Path, encoding: str | None = None, answers_from: int | None = None
) -> QuestionList:
    """Read a question file. No message quotes a cell, so a log never holds a hidden question.

    With `answers_from`, an answer that is a whole number is an option's position, counted from it.
    """
    file = _read_file(path, encoding)
    by_prompt: dict[str, _PlacedQuestion] = {}
    places_of_ids: dict[str, str] = {}
    faults = []
    repeats = []
    number = 0
    for place, row in file.rows:
        number += 1
        if number > MAX_QUESTIONS:
            raise DocumentError(path, f"has over {MAX_QUESTIONS:,} questions. Use fewer.")
        try:
            question = _question_from(
                row, number=number, is_delimited=file.is_delimited, answers_from=answers_from
            )
        except RowError as error:
            faults.append(f"{place}: {error}")
            continue
        earlier = by_prompt.get(question.prompt)
        if earlier is None:
            by_prompt[question.prompt] = _PlacedQuestion(place, question)
            first_place = places_of_ids.setdefault(question.id, place)
            if first_place != place:
                faults.append(f"{place}: has the same id as {first_place}. Change or remove one.")
        elif _have_the_same_answers(earlier.question, question):
            repeats.append(place)
        else:
            faults.append(
                f"{place}: has the same question as {earlier.place}, with another answer."
                " Change or remove one."
            )
    if faults:
        raise DocumentError(path, *faults[:MAX_FAULTS])
    if not by_prompt:
        raise DocumentError(path, "holds no question. Add some.")
    if repeats:
        reasons = {"The same as an earlier one": repeats}
        warn(f"{path}: " + left_out("question", total=number, reasons=reasons))
    _warn_of_missing_answers(path, by_prompt.values())
    return QuestionList(cases=tuple(placed.question for placed in by_prompt.values()))


def _warn_of_missing_answers(path: Path, questions: Iterable[_PlacedQuestion]) -> None:
    """Warn of lost answers.

    A file may have no answers at all. One that lacks only some has probably lost them.
    """
    with_options = [placed for placed in questions if placed.question.prompt.endswith(INSTRUCTION)]
    unanswered = [placed.place for placed in with_options if not placed.question.answer_key]
    if 0 < len(unanswered) < len(with_options):
        warn(
            f"{path}: {listed(unanswered)}: has options but no answer, so the baseline's will count"
            " as right. Fill it in, or remove the row."
        )


def _have_the_same_answers(one: Question, other: Question) -> bool:
    return (
        one.supplied_references == other.supplied_references
        and one.accepted_token_sequences == other.accepted_token_sequences
    )


def _read_file(path: Path, encoding: str | None) -> _QuestionFile:
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
        raise DocumentError(path, 'is a workbook. Save the sheet as "CSV UTF-8", and name that.')
    if is_parquet(path):
        rows = parquet_rows(path, QuestionSet.MAX_BYTES, wanted=_field_of)
        return _QuestionFile(rows=rows, is_delimited=False)
    text = read_text(path, QuestionSet.MAX_BYTES, encoding)
    if _START_OF_JSON.match(text) or ".json" in suffix:
        rows = json_rows(text, path, noun="question", keys=("cases", "questions"))
        return _QuestionFile(rows=rows, is_delimited=False)
    if bare := read_bare_table(text, fits=_is_mmlu_row):
        warn(
            f"{path}: has no header, so it is read as MMLU's CSV: a question, four options and the"
            " answer. If its columns are others, add a header that names them."
        )
        return _QuestionFile(rows=[_with_mmlu_columns(row) for row in bare], is_delimited=True)
    rows = read_table(text, path, column_of=_field_of, required="question")
    return _QuestionFile(rows=rows, is_delimited=True)


def _is_mmlu_row(cells: list[str]) -> bool:
    if len(cells) != len(_MMLU_COLUMNS) or _field_of(cells[0]):  # a header is no such row
        return False
    return re.fullmatch("[A-Da-d0-4]", cells[-1].strip()) is not None


def _with_mmlu_columns(row: FileRow) -> FileRow:
    return FileRow(row.place, dict(zip(_MMLU_COLUMNS, row.content, strict=True)))


def _field_of(name: str) -> str | None:
    """Return the field that a key or a column's name stands for, however it is spelled."""
    if len(name) >= 100:
        return None
    return _FIELDS.get(re.sub(r"[\W_]+", "", name.casefold()))


def _question_from(
    row: Any, *, number: int, is_delimited: bool, answers_from: int | None
) -> Question:
    fields = _with_plain_options(_with_plain_question(_fields(row)))
    prompt = _text(fields, "question")
    answer = _text(fields, "answer")
    key = _text(fields, "answer key")
    if prompt is None:
        raise RowError("has no question. Fill it in, or remove the row.")
    if is_delimited and "answer" in fields and answer is None and key is None:
        # It may be a note under the table, or half of a question that lost its quotes.
        raise RowError("has no answer. Fill it in, or remove the row if it is not a question.")
    options = _options(fields, prompt=prompt, answer=answer, key=key, answers_from=answers_from)
    if options.texts:
        lines = [f"{LETTERS[index]}) {text}" for index, text in enumerate(options.texts)]
        prompt = "\n\n".join([prompt, "\n".join(lines), INSTRUCTION])
        if options.correct is not None:
            key = LETTERS[options.correct]
            answer = options.texts[options.correct]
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
    """Return the values of a row's known keys, each under its field's own name."""
    if not isinstance(row, dict):
        raise RowError('must be an object, such as {"question": "...", "answer": "..."}.')
    fields: dict[str, Any] = {}
    for name, value in row.items():
        field = name if name in _SPELLINGS else _field_of(name)
        if field is None:
            continue
        if isinstance(value, float) and math.isnan(value):  # pandas' empty cell
            value = None
        if fields.setdefault(field, value) != value:
            raise RowError(f"two keys could be the {field}. Remove one.")
    return fields


def _with_plain_question(fields: dict[str, Any]) -> dict[str, Any]:
    """Unpack ARC's question, which is an object that holds the stem and the options."""
    nested = fields.get("question")
    if not isinstance(nested, dict):
        return fields
    inner = {}
    for name, value in nested.items():
        key = "question" if name.lower() == "stem" else name
        inner[key] = value
    return {**fields, "question": None, **_fields(inner)}


def _with_plain_options(fields: dict[str, Any]) -> dict[str, Any]:
    """Turn ARC's labelled options into a list of texts, and the answer's label into its letter."""
    options = _labelled_options(fields.get("options"))
    if options is None:
        return fields
    labels = [(_as_text(label, "label") or "").upper() for label in options.labels]
    are_distinct = "" not in labels and len(set(labels)) == len(labels)
    have_texts = len(options.texts) == len(labels) and None not in options.texts
    if not (are_distinct and have_texts and len(labels) <= len(LETTERS)):
        raise RowError(f"needs up to {len(LETTERS)} options, each with a text and its own label.")
    letters = {label: LETTERS[index] for index, label in enumerate(labels)}
    fields = {**fields, "options": options.texts}
    key = _text(fields, "answer key")
    if key is not None:
        if _as_label(key) not in letters:
            raise RowError("its answer key is not one of its options' labels. Correct it.")
        fields["answer key"] = letters[_as_label(key)]
        return fields
    answer = _text(fields, "answer")
    if answer and answer.isalpha():
        fields["answer key"] = letters.get(answer.upper())
    return fields


def _labelled_options(options: Any) -> _LabelledOptions | None:
    """Read options that have labels: as two lists, as texts by label, or as a list of objects."""
    if isinstance(options, dict):
        parts = _lower_keys(options)
        if "text" in parts:
            return _LabelledOptions(labels=_list(parts, "label"), texts=_list(parts, "text"))
        return _LabelledOptions(labels=list(options), texts=list(options.values()))
    if isinstance(options, list) and options and all(isinstance(each, dict) for each in options):
        objects = [_lower_keys(option) for option in options]
        return _LabelledOptions(
            labels=[option.get("label") for option in objects],
            texts=[option.get("text") for option in objects],
        )
    return None


def _lower_keys(table: dict[str, Any]) -> dict[str, Any]:
    return {name.strip().lower(): value for name, value in table.items()}


def _as_label(answer: str) -> str:
    """Take the marks off an answer such as "(b)" or "B."."""
    return answer.strip("(). ").upper()


def _text(fields: dict[str, Any], name: str) -> str | None:
    return _as_text(fields.get(name), name)


def _as_text(value: Any, name: str) -> str | None:
    if value is None:
        return None
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return json.dumps(value)
    if not isinstance(value, str):
        raise RowError(f"the {name} must be text.")
    if not is_intact(value):
        raise RowError(f"the {name} has half of a surrogate pair. Remove it.")
    return tidy(value) or None


def _list(fields: dict[str, Any], name: str) -> list[Any]:
    """Read a JSON list, which a table holds as text in one cell."""
    value = fields.get(name)
    if isinstance(value, str):
        try:
            value = msgspec.json.decode(value.strip() or "[]", type=list)
        except (msgspec.DecodeError, RecursionError):
            raise RowError(f"the {name} must be a JSON list, in square brackets.") from None
    if value is None:
        return []
    if not isinstance(value, list):
        raise RowError(f"the {name} must be a list.")
    if not all(is_intact(item) for item in value if isinstance(item, str)):
        raise RowError(f"the {name} have half of a surrogate pair. Remove it.")
    return value


def _options(
    fields: dict[str, Any],
    *,
    prompt: str,
    answer: str | None,
    key: str | None,
    answers_from: int | None,
) -> _Options:
    """Return the options and the correct one. A file's order stays: one may cite another."""
    incorrect = _incorrect_answers(fields)
    ordered = _ordered_options(fields)
    if not incorrect:
        if not ordered:
            return _Options(texts=[], correct=None)
        correct = _correct_option(ordered, answer=answer, key=key, answers_from=answers_from)
        return _Options(texts=ordered, correct=correct)
    if ordered or answer is None:
        raise RowError("has incorrect answers, so it needs a correct answer and no other options.")
    if len(incorrect) >= len(LETTERS):
        raise RowError(f"has more than {len(LETTERS)} options. Remove some.")
    if answer in incorrect:
        raise RowError("its correct answer is also among the incorrect ones. Change one.")
    # Each option's place depends on the texts alone, not on the row, the file or the Python.
    shuffled = sorted({answer, *incorrect}, key=lambda option: digest_of([prompt, option]))
    return _Options(texts=shuffled, correct=shuffled.index(answer))


def _incorrect_answers(fields: dict[str, Any]) -> list[str]:
    in_columns = [_text(fields, f"incorrect answer {n}") for n in range(1, 10)]
    in_a_list = [_as_text(item, "option") for item in _list(fields, "incorrect answers")]
    return [text for text in in_columns + in_a_list if text]


def _ordered_options(fields: dict[str, Any]) -> list[str]:
    """Return the options that a row gives as a list, or else in a column each."""
    given = [_as_text(item, "option") for item in _list(fields, "options")]
    if not given:
        given = [_text(fields, f"option {letter}") for letter in LETTERS]
    while given and given[-1] is None:
        given.pop()
    if None in given or len(given) == 1 or len(given) > len(LETTERS):
        raise RowError(f"needs 2 to {len(LETTERS)} options, with no empty one between them.")
    return [text for text in given if text is not None]


def _correct_option(
    options: list[str], *, answer: str | None, key: str | None, answers_from: int | None
) -> int | None:
    """Find the answer, a letter, a text or a position, among options in the file's own order."""
    given = key or answer
    if given is None:
        return None
    meant = set()  # the index of each option that the row could mean
    if answer is not None and answer in options:
        meant.add(options.index(answer))
    # pandas may write a position as 2.0
    number = re.fullmatch(r"(?P<whole>[0-9]|10)(?P<fraction>\.0)?", given)
    if number and answers_from is not None:
        position = _position(int(number["whole"]), counted_from=answers_from, among=len(options))
        if not key:  # the answer is the position, even if an option's text is that number
            meant.clear()
        meant.add(position)
    elif number and int(number["whole"]) <= len(options):
        is_settled_by_text = bool(meant) and bool(key or number["fraction"])
        if not is_settled_by_text:
            raise RowError(
                "its answer is a number that could be a position. If it is one, pass"
                " --answers-from 0 (as for MMLU) or --answers-from 1. If not, give the option's"
                " letter."
            )
    meant.update(index for index in range(len(options)) if LETTERS[index] == _as_label(given))
    if not meant:
        raise RowError("its answer is neither an option's letter nor an option's text. Give one.")
    if len(meant) > 1:
        raise RowError(
            "its answer is one option's letter and another's text. Give only an answer key."
        )
    return meant.pop()


def _position(number: int, *, counted_from: int, among: int) -> int:
    """Return the index of the option that a number names."""
    index = number - counted_from
    if not 0 <= index < among:
        raise RowError(
            f"its answer is no position counted from {counted_from}. Check --answers-from."
        )
    return index
