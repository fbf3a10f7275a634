"""Reads the question files that organisers have: GPQA, MMLU, ARC, and plain tables or JSON."""

import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from mlx_referee.errors import DocumentError
from mlx_referee.formats.faults import MAX_FAULTS
from mlx_referee.formats.input_warnings import left_out, listed, warn
from mlx_referee.formats.parquet import is_parquet, parquet_rows
from mlx_referee.formats.parsing import is_intact, json_rows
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


def read_questions(
    path: Path, encoding: str | None = None, answers_from: int | None = None
) -> QuestionList:
    """Read a question file. No message quotes a cell, so a log never holds a hidden question.

    With `answers_from`, an answer that is a whole number is an option's position, counted from it.
    """
    rows, tabular = _read_rows(path, encoding)
    kept: dict[str, tuple[str, Question]] = {}
    places_of_ids: dict[str, str] = {}
    faults, repeats = list[str](), list[str]()
    number = 0
    for number, (place, row) in enumerate(rows, start=1):
        if number > MAX_QUESTIONS:
            raise DocumentError(path, f"has over {MAX_QUESTIONS:,} questions. Use fewer.")
        try:
            question = question_from(row, number, tabular, answers_from)
        except RowError as error:
            faults.append(f"{place}: {error}")
            continue
        first_place, first = kept.setdefault(question.prompt, (place, question))
        if first is question:
            if (other := places_of_ids.setdefault(question.id, place)) != place:
                faults.append(f"{place}: has the same id as {other}. Change or remove one.")
        elif _answers(first) == _answers(question):
            repeats.append(place)
        else:
            faults.append(
                f"{place}: has the same question as {first_place}, with another answer."
                " Change or remove one."
            )
    if faults or not kept:
        raise DocumentError(path, *faults[:MAX_FAULTS] or ["holds no question. Add some."])
    if repeats:
        warn(f"{path}: " + left_out("question", number, {"The same as an earlier one": repeats}))
    _warn_of_missing_answers(path, kept.values())
    return QuestionList(cases=tuple(question for _, question in kept.values()))


def _warn_of_missing_answers(path: Path, questions: Iterable[tuple[str, Question]]) -> None:
    """Warn of lost answers.

    A file may have no answers at all. One that lacks only some has probably lost them.
    """
    answers = {place: q.answer_key for place, q in questions if q.prompt.endswith(INSTRUCTION)}
    if any(answers.values()) and (places := [place for place in answers if not answers[place]]):
        warn(
            f"{path}: {listed(places)}: has options but no answer, so the baseline's will count as"
            " right. Fill it in, or remove the row."
        )


def _answers(question: Question) -> tuple[object, ...]:
    return question.supplied_references, question.accepted_token_sequences


def _read_rows(path: Path, encoding: str | None) -> tuple[Iterable[tuple[str, Any]], bool]:
    """Return each row after its place, and whether they are from a delimited table."""
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise DocumentError(path, 'is a workbook. Save the sheet as "CSV UTF-8", and name that.')
    if is_parquet(path):
        return parquet_rows(path, QuestionSet.MAX_BYTES, field_of), False
    text = read_text(path, QuestionSet.MAX_BYTES, encoding)
    if re.match(r'\s*(\{\s*["}]|\[\s*[]{])', text) or ".json" in path.suffix.lower():
        return json_rows(text, path, "question", ("cases", "questions")), False
    if bare := read_bare_table(text, _is_mmlu_row):
        warn(
            f"{path}: has no header, so it is read as MMLU's CSV: a question, four options and the"
            " answer. If its columns are others, add a header that names them."
        )
        return [(at, dict(zip(_MMLU_COLUMNS, cells, strict=True))) for at, cells in bare], True
    return read_table(text, path, field_of, "question"), True


def _is_mmlu_row(cells: list[str]) -> bool:
    if len(cells) != len(_MMLU_COLUMNS) or field_of(cells[0]):  # a header is no such row
        return False
    return re.fullmatch("[A-Da-d0-4]", cells[-1].strip()) is not None


class RowError(Exception):
    pass


def field_of(name: str) -> str | None:
    return _FIELDS.get(re.sub(r"[\W_]+", "", name.casefold())) if len(name) < 100 else None


def question_from(row: Any, number: int, tabular: bool, answers_from: int | None) -> Question:
    fields = _with_plain_options(_fields(row))
    prompt, answer, key = (_text(fields, name) for name in ("question", "answer", "answer key"))
    if prompt is None:
        raise RowError("has no question. Fill it in, or remove the row.")
    if tabular and "answer" in fields and answer is key is None:
        # It may be a note under the table, or half of a question that lost its quotes.
        raise RowError("has no answer. Fill it in, or remove the row if it is not a question.")
    options, correct = _options(fields, prompt, answer, key, answers_from)
    if options:
        lettered = "\n".join(
            f"{letter}) {text}" for letter, text in zip(LETTERS, options, strict=False)
        )
        prompt = f"{prompt}\n\n{lettered}\n\n{INSTRUCTION}"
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
        if isinstance(value, float) and math.isnan(value):  # pandas' empty cell
            value = None
        if fields.setdefault(field, value) != value:
            raise RowError(f"two keys could be the {field}. Remove one.")
    return fields


def _with_plain_options(fields: dict[str, Any]) -> dict[str, Any]:
    """Turn ARC's labelled options into a list of texts, and the answer's label into its letter."""
    if isinstance(nested := fields.get("question"), dict):
        inner = {"question" if name.lower() == "stem" else name: v for name, v in nested.items()}
        fields = {**fields, "question": None, **_fields(inner)}
    options = fields.get("options")
    if isinstance(options, dict):
        parts = {name.strip().lower(): value for name, value in options.items()}
        if "text" in parts:
            labels, texts = _list(parts, "label"), _list(parts, "text")
        else:
            labels, texts = list(options), list(options.values())
    elif isinstance(options, list) and options and all(isinstance(o, dict) for o in options):
        each = [{name.strip().lower(): value for name, value in o.items()} for o in options]
        labels, texts = ([option.get(name) for option in each] for name in ("label", "text"))
    else:
        return fields
    names = [(_as_text(label, "label") or "").upper() for label in labels]
    if not (len(set(names) - {""}) == len(names) == len(texts) <= len(LETTERS)) or None in texts:
        raise RowError(f"needs up to {len(LETTERS)} options, each with a text and its own label.")
    fields, letters = {**fields, "options": texts}, dict(zip(names, LETTERS, strict=False))
    if (key := _text(fields, "answer key")) is not None:
        if (letter := letters.get(key.strip("(). ").upper())) is None:
            raise RowError("its answer key is not one of its options' labels. Correct it.")
        fields["answer key"] = letter
    elif (answer := _text(fields, "answer")) and answer.isalpha():
        fields["answer key"] = letters.get(answer.upper())
    return fields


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
    if not isinstance(value, list | None):
        raise RowError(f"the {name} must be a list.")
    if not all(is_intact(item) for item in value or () if isinstance(item, str)):
        raise RowError(f"the {name} have half of a surrogate pair. Remove it.")
    return value or []


def _options(
    fields: dict[str, Any], prompt: str, answer: str | None, key: str | None, first: int | None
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
        return options, _correct_option(options, answer, key, first) if options else None
    if ordered or answer is None:
        raise RowError("has incorrect answers, so it needs a correct answer and no other options.")
    if len(wrong) >= len(LETTERS):
        raise RowError(f"has more than {len(LETTERS)} options. Remove some.")
    if answer in wrong:
        raise RowError("its correct answer is also among the incorrect ones. Change one.")
    # Each option's place depends on the texts alone, not on the row, the file or the Python.
    options = sorted({answer, *wrong}, key=lambda option: digest_of([prompt, option]))
    return options, options.index(answer)


def _correct_option(
    options: list[str], answer: str | None, key: str | None, first: int | None
) -> int | None:
    """Find the answer, a letter, a text or a position, among options in the file's own order."""
    if (given := key or answer) is None:
        return None
    named = {options.index(answer)} if answer is not None and answer in options else set()
    number = re.fullmatch(r"([0-9]|10)(\.0)?", given)  # pandas may write a position as 2.0
    if number and first is not None:
        if not 0 <= (position := int(number[1]) - first) < len(options):
            raise RowError(f"its answer is no position counted from {first}. Check --answers-from.")
        named = {position} | (named if key else set())
    elif number and int(number[1]) <= len(options) and not (named and (key or number[2])):
        raise RowError(
            "its answer is a number that could be a position. If it is one, pass --answers-from 0"
            " (as for MMLU) or --answers-from 1. If not, give the option's letter."
        )
    letters = list(LETTERS[: len(options)])
    named |= {n for n, letter in enumerate(letters) if letter == given.strip("(). ").upper()}
    if not named:
        raise RowError("its answer is neither an option's letter nor an option's text. Give one.")
    if len(named) > 1:
        raise RowError(
            "its answer is one option's letter and another's text. Give only an answer key."
        )
    return named.pop()
