"""Strict JSON and forgiving TOML, as plain data that a schema can describe."""

import json
import math
import re
import tomllib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from mlx_referee.errors import DocumentError
from mlx_referee.formats.faults import key_path
from mlx_referee.formats.text import read_unicode
from mlx_referee.formats.versions import is_newer

MAX_NESTING = 16
_CASELESS = (
    "base_revision",
    "device",
    "revision",
    "rule",
    "schedule",
    "sha256",
    "sources",
    "track",
)


def read_data(path: Path, max_bytes: int) -> Any:
    text = read_unicode(path, max_bytes)
    return parse_toml(text, path) if path.suffix.lower() == ".toml" else parse_json(text, path)


def parse_json(text: str, source: object) -> Any:
    """Parse JSON with no NaN, repeated key or deep nesting. No fault quotes the text."""
    data = _load_json(text, source)
    if found := _odd_value(data, 0):
        raise DocumentError(source, f"holds {found[1]}. Remove it.")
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
    if found := _odd_value(data, 0):
        raise DocumentError(path, f"{key_path(found[0])}: is {found[1]}. Give a plain value.")
    try:
        return _in_lower_case(data, "")
    except _RepeatedKeyError:
        raise DocumentError(path, "has a key twice, in different letter case. Keep one.") from None


def _in_lower_case(value: Any, key: str) -> Any:
    """Lower the case of keys, keywords and hashes, since people type TOML."""
    if isinstance(value, dict):
        return _without_repeats(
            [(k.lower(), _in_lower_case(v, k.lower())) for k, v in value.items()]
        )
    if isinstance(value, list):
        return [_in_lower_case(item, key) for item in value]
    return value.strip().lower() if isinstance(value, str) and key in _CASELESS else value


class _RepeatedKeyError(Exception):
    pass


def _without_repeats(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) != len(pairs):
        raise _RepeatedKeyError
    return result


def _odd_value(value: Any, depth: int) -> tuple[list[str | int], str] | None:
    """Find a value that parses but that no schema can describe: where, and what."""
    if not isinstance(value, dict | list):
        return ([], what) if (what := _odd_scalar(value)) else None
    if depth == MAX_NESTING:
        return [], f"nesting of more than {MAX_NESTING} levels"
    if isinstance(value, dict) and (what := _odd_scalar("".join(value))):
        return [], what
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if type(item) is not int and (found := _odd_value(item, depth + 1)):
            return [key, *found[0]], found[1]
    return None


def _odd_scalar(value: Any) -> str | None:
    if isinstance(value, float):
        return None if math.isfinite(value) else "a number that is not finite"
    if isinstance(value, str):
        return None if is_intact(value) else "text with half of a surrogate pair"
    return None if value is None or isinstance(value, int) else "a date or a time"


def is_intact(text: str) -> bool:
    """Say whether a text is all Unicode. JSON can spell half of a character."""
    return text.isascii() or text.encode(errors="replace").decode() == text


def json_rows(text: str, path: Path, noun: str, keys: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Yield each row of JSON Lines, or of a list that may lie under a key, after its place.

    A row may hold any value, so that one in a column of no interest does no harm.
    """
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if len(lines) > 1 and re.fullmatch(r"\s*\{.*\}\s*", lines[0][1]):
        for number, line in lines:
            yield f"line {number}", _load_json(line, path, number)
        return
    data = _load_json(text, path)
    if isinstance(data, dict):
        if is_newer("questions", data):
            raise DocumentError(path, "schema_version: is newer than this referee. Upgrade it.")
        lists = [value for key, value in data.items() if key.lower() in keys]
        data = lists[0] if len(lists) == 1 else [data]
    if not isinstance(data, list):
        raise DocumentError(path, f'must be a list of {noun}s, or have one under "cases".')
    for number, row in enumerate(data, start=1):
        yield f"{noun} {number}", row
