"""Strict JSON and forgiving TOML, as plain data that a schema can describe."""

import json
import math
import re
import tomllib
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mlx_referee.errors import DocumentError
from mlx_referee.formats.faults import key_path
from mlx_referee.formats.text import read_unicode
from mlx_referee.formats.versions import TOO_NEW, is_newer

MAX_NESTING = 16
_CASELESS = (
    "api",
    "base_revision",
    "device",
    "revision",
    "rule",
    "schedule",
    "sha256",
    "sources",
    "track",
)


class FileRow(NamedTuple):
    """One row of a user's file. `place` says where it is, in words, such as "line 3"."""

    place: str
    content: Any


class _OddValue(NamedTuple):
    """A value that parses, but that no schema can describe."""

    path: list[str | int]
    description: str


def read_data(path: Path, max_bytes: int) -> Any:
    text = read_unicode(path, max_bytes)
    if path.suffix.lower() == ".toml":
        return parse_toml(text, path)
    return parse_json(text, path)


def parse_json(text: str, source: object) -> Any:
    """Parse JSON with no NaN, repeated key or deep nesting. No fault quotes the text."""
    data = _load_json(text, source)
    if odd := _find_odd_value(data, depth=0):
        raise DocumentError(source, f"holds {odd.description}. Remove it.")
    return data


def _load_json(text: str, source: object, line: int | None = None) -> Any:
    """Parse a whole file, or the one `line` of JSON Lines."""
    where = f"{source}: line {line}" if line else source
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        place = f"line {line or error.lineno}, column {error.colno}"
        raise DocumentError(source, f"{place}: is not valid JSON ({error.msg}).") from None
    except _RepeatedKeyError:
        raise DocumentError(where, "has the same key twice in one object. Keep one.") from None
    except (RecursionError, ValueError):
        raise DocumentError(where, "is nested too deeply, or has an endless number.") from None


def parse_toml(text: str, path: Path) -> Any:
    try:
        data = tomllib.loads(text.replace("\xa0", " "))
    except RecursionError:
        raise DocumentError(path, "is nested too deeply. Use plain keys and tables.") from None
    except ValueError as error:
        raise DocumentError(
            path, f"is not valid TOML: {error}. Write key = value, with text in straight quotes."
        ) from None
    if odd := _find_odd_value(data, depth=0):
        raise DocumentError(
            path, f"{key_path(odd.path)}: is {odd.description}. Give a plain value."
        )
    try:
        return _in_lower_case(data, key="")
    except _RepeatedKeyError:
        raise DocumentError(path, "has a key twice, in different letter case. Keep one.") from None


def _in_lower_case(value: Any, key: str) -> Any:
    """Lower the case of keys, keywords and hashes, since people type TOML."""
    if isinstance(value, dict):
        pairs = [(name.lower(), _in_lower_case(item, name.lower())) for name, item in value.items()]
        return _without_repeats(pairs)
    if isinstance(value, list):
        return [_in_lower_case(item, key) for item in value]
    if isinstance(value, str) and key in _CASELESS:
        return value.strip().lower()
    return value


class _RepeatedKeyError(Exception):
    pass


def _without_repeats(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) != len(pairs):
        raise _RepeatedKeyError
    return result


def _find_odd_value(value: Any, depth: int) -> _OddValue | None:
    if not isinstance(value, dict | list):
        return _odd_scalar(value)
    if depth == MAX_NESTING:
        return _OddValue([], f"nesting of more than {MAX_NESTING} levels")
    items: Iterable[tuple[str | int, Any]]
    if isinstance(value, dict):
        if odd_key := _odd_scalar("".join(value)):
            return odd_key
        items = value.items()
    else:
        items = enumerate(value)
    for key, item in items:
        if type(item) is int:  # most of a large file is token ids, so they are spared the call
            continue
        if odd := _find_odd_value(item, depth + 1):
            return _OddValue([key, *odd.path], odd.description)
    return None


def _odd_scalar(value: Any) -> _OddValue | None:
    if isinstance(value, float):
        return None if math.isfinite(value) else _OddValue([], "a number that is not finite")
    if isinstance(value, str):
        return None if is_intact(value) else _OddValue([], "text with half of a surrogate pair")
    if value is None or isinstance(value, int):
        return None
    return _OddValue([], "a date or a time")


def is_intact(text: str) -> bool:
    """Say whether a text is all Unicode. JSON can spell half of a character."""
    return text.isascii() or text.encode(errors="replace").decode() == text


def json_rows(text: str, path: Path, *, noun: str, keys: Collection[str]) -> Iterator[FileRow]:
    """Yield each row of JSON Lines, or of a list that may lie under one of `keys`.

    A row may hold any value, so that one in a column of no interest does no harm.
    """
    lines = {number: line for number, line in enumerate(text.split("\n"), start=1) if line.strip()}
    first_line = next(iter(lines.values()), "")
    if len(lines) > 1 and re.fullmatch(r"\s*\{.*\}\s*", first_line):
        for number, line in lines.items():
            yield FileRow(f"line {number}", _load_json(line, path, line=number))
        return
    data = _load_json(text, path)
    if isinstance(data, dict):
        if is_newer("questions", data):
            raise DocumentError(path, TOO_NEW)
        lists = [value for key, value in data.items() if key.lower() in keys]
        data = lists[0] if len(lists) == 1 else [data]
    if not isinstance(data, list):
        raise DocumentError(path, f'must be a list of {noun}s, or have one under "cases".')
    for number, row in enumerate(data, start=1):
        yield FileRow(f"{noun} {number}", row)
