"""Turns one row of a question file, whatever its columns are called, into a question."""

import json
import re
from typing import Any

import msgspec

from mlx_referee.formats.questions import Question
from mlx_referee.formats.text import tidy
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
    """Options that the file already puts in order stay in it: one may refer to another's letter."""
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
    """For options in the file's own order, where the answer may be a letter or a text."""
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
