"""The one edge where files become typed documents, and documents become files."""

import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from mlx_referee.errors import DocumentError
from mlx_referee.formats.faults import TOO_LARGE_TO_EXPLAIN, schema_faults
from mlx_referee.formats.parsing import read_data
from mlx_referee.formats.types import Document
from mlx_referee.storage.atomic import write_atomically
from mlx_referee.storage.trees import digest_of

D = TypeVar("D", bound=Document)


def read_document(kind: type[D], path: Path) -> D:
    return to_document(kind, read_data(path, kind.MAX_BYTES), path, quote=not kind.PRIVATE)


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
