"""The one edge where files become typed documents, and documents become files."""

import json
import math
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from mlx_referee.errors import UsageError
from mlx_referee.formats.faults import TOO_LARGE_TO_EXPLAIN, key_path, schema_faults
from mlx_referee.formats.text import read_text
from mlx_referee.formats.types import Document
from mlx_referee.storage.atomic import write_atomically
from mlx_referee.storage.trees import digest_of

D = TypeVar("D", bound=Document)
MAX_NESTING = 16
_CASELESS = ("base_revision", "device", "revision", "schedule", "sha256", "sources", "track")


class DocumentError(UsageError):
    """A file that does not follow its format. Each fault names its key and its fix."""

    def __init__(self, source: object, *faults: str) -> None:
        super().__init__("\n".join(f"{source}: {fault}" for fault in faults))
        self.faults = faults


def read_document(kind: type[D], path: Path) -> D:
    return to_document(kind, read_data(path, kind.MAX_BYTES), path, quote=not kind.PRIVATE)


def read_data(path: Path, max_bytes: int) -> Any:
    text = read_text(path, max_bytes)
    return _parse_toml(text, path) if path.suffix == ".toml" else parse_json(text, path)


def parse_json(text: str, source: object) -> Any:
    """Strict JSON: no NaN, no repeated key, no deep nesting. No fault quotes the text."""
    try:
        data = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise DocumentError(source, f"{place}: is not valid JSON ({error.msg}).") from None
    except _RepeatedKeyError:
        raise DocumentError(source, "has the same key twice in one object. Keep one.") from None
    except (RecursionError, ValueError):
        raise DocumentError(source, "is nested too deeply, or has an endless number.") from None
    if found := _odd_value(data, 0):
        raise DocumentError(source, f"holds {found[1]}. Remove it.")
    return data


def to_document(kind: type[D], data: Any, source: object, *, quote: bool = True) -> D:
    version = data.get("schema_version") if isinstance(data, dict) else None
    if type(version) is int and version > 1:
        raise DocumentError(source, "schema_version: is newer than this referee. Upgrade it.")
    if type(version) is float and version.is_integer():
        data = {**data, "schema_version": int(version)}
    faults = schema_faults(kind.SCHEMA, data, quote=quote)
    if faults and faults != [TOO_LARGE_TO_EXPLAIN]:
        raise DocumentError(source, *faults)
    try:
        document = msgspec.convert(data, kind, strict=False)  # JSON Schema counts 2.0 as an integer
    except msgspec.ValidationError as error:  # it stops at the first fault, whatever the size
        raise DocumentError(source, str(error)[:300] if quote else TOO_LARGE_TO_EXPLAIN) from None
    if faults:
        raise DocumentError(source, *faults)
    return document


def document_digest(document: Document) -> str:
    """Of the content, so that line ends, comments and spelled-out defaults do not change it."""
    return digest_of(msgspec.to_builtins(_chosen(document) if document.TYPED else document))


def _chosen(value: Any) -> Any:
    """Less every default, so that a key which a later release adds changes no earlier digest."""
    if not isinstance(value, msgspec.Struct):
        return value
    parts = ((field, getattr(value, field.name)) for field in msgspec.structs.fields(value))
    return {field.name: _chosen(part) for field, part in parts if part != field.default}


def encode(document: Document) -> bytes:
    """Readable JSON: indented, but with each small list or object of numbers on one line."""
    return _layout(msgspec.to_builtins(document), "").encode() + b"\n"


def write_document(path: Path, document: Document, mode: int = 0o666) -> None:
    content = encode(document)
    if faults := schema_faults(document.SCHEMA, json.loads(content), quote=False):
        raise ValueError(f"refusing to write an invalid {path.name}: {faults}")
    write_atomically(path, content, mode)


def _layout(value: Any, indent: str) -> str:
    if not isinstance(value, dict | list | tuple) or _is_flat(value):
        return json.dumps(value, allow_nan=False)
    inner = indent + " "
    if isinstance(value, dict):
        rows = [f"{json.dumps(key)}: {_layout(item, inner)}" for key, item in value.items()]
    else:
        rows = [_layout(item, inner) for item in value]
    opening, closing = "{}" if isinstance(value, dict) else "[]"
    return f"{opening}\n{inner}" + f",\n{inner}".join(rows) + f"\n{indent}{closing}"


def _is_flat(value: Any) -> bool:
    if isinstance(value, dict):
        return len(value) <= 4 and all(map(_is_flat, value.values()))
    if isinstance(value, list | tuple):
        return all(isinstance(item, int | float) for item in value)
    return isinstance(value, int | float)


def _parse_toml(text: str, path: Path) -> Any:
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
    """People type TOML, so the case of a key, a keyword or a hash does not matter."""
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
    """Where the data holds something that parses but that no schema can describe, and what."""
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
        intact = value.isascii() or value.encode(errors="replace").decode() == value
        return None if intact else "text with half of a surrogate pair"
    return None if value is None or isinstance(value, int) else "a date or a time"
