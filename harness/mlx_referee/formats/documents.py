"""The one edge where files become typed documents, and documents become files."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from mlx_referee.errors import DocumentError, UsageError
from mlx_referee.formats import versions
from mlx_referee.formats.faults import TOO_LARGE_TO_EXPLAIN, schema_faults
from mlx_referee.formats.parsing import read_data
from mlx_referee.formats.types import Document, Part
from mlx_referee.storage.files import write_atomically
from mlx_referee.storage.trees import digest_of

D = TypeVar("D", bound=Document)
_MAX_KEYS_ON_A_LINE = 5


def read_document(kind: type[D], path: Path) -> D:
    data = read_data(path, kind.MAX_BYTES)
    return to_document(kind, data, path, quote=not kind.PRIVATE)


def to_document(kind: type[D], data: Any, source: object, *, quote: bool = True) -> D:
    """Check `data`, migrate it in place, and convert it. Without `quote`, no fault repeats it."""
    if versions.is_newer(kind.SCHEMA, data):
        raise DocumentError(source, versions.TOO_NEW)
    faults = schema_faults(kind.SCHEMA, data, quote=quote)
    if faults and faults != [TOO_LARGE_TO_EXPLAIN]:
        raise DocumentError(source, *faults)
    try:
        if not faults and "schema_version" in data:
            versions.migrate(kind.SCHEMA, data, typed=kind.TYPED)
        document = msgspec.convert(data, kind, strict=False)  # JSON Schema counts 2.0 as an integer
    except versions.VersionError as error:
        raise DocumentError(source, str(error)) from None
    except msgspec.ValidationError as error:  # it stops at the first fault, whatever the size
        fault = str(error)[:300] if quote else TOO_LARGE_TO_EXPLAIN
        raise DocumentError(source, fault) from None
    if faults:
        raise DocumentError(source, *faults)
    return document


def as_stored(document: Document) -> dict[str, Any]:
    """Return the document as plain data, in the version that it was stored with."""
    data: dict[str, Any] = msgspec.to_builtins(document)
    versions.restore(document.SCHEMA, document.schema_version, data)
    return data


def document_digest(document: Document) -> str:
    """Digest the stored content. Line ends, comments and spelled-out defaults do not count."""
    if not document.TYPED:
        return digest_of(as_stored(document))
    defaults = versions.defaults_in(document.SCHEMA, document.schema_version)
    data = _without_defaults(document, {**defaults, "schema_version": 1})
    versions.restore_for_digest(document.SCHEMA, document.schema_version, data)
    return digest_of(data)


def _without_defaults(part: Part, defaults: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Leave out what equals its default.

    `defaults` has, by dotted key, those of the document's version that are not today's.
    """
    chosen = {}
    for field in msgspec.structs.fields(part):
        key = prefix + field.name
        value = getattr(part, field.name)
        if isinstance(value, Part):
            inner = _without_defaults(value, defaults, prefix=f"{key}.")
            if inner or field.required:
                chosen[field.name] = inner
        elif value != defaults.get(key, field.default):
            chosen[field.name] = msgspec.to_builtins(value)
    return chosen


def encode(document: Document) -> bytes:
    """Return readable JSON: indented, but with each small list or object of numbers on one line."""
    return _layout(as_stored(document), indent="").encode() + b"\n"


def encode_checked(document: Document) -> bytes:
    """Encode a document for storing, and refuse one that could not be read again."""
    content = encode(document)
    check_size(type(document), len(content))
    to_document(type(document), json.loads(content), f"a new {document.SCHEMA}", quote=False)
    return content


def check_size(kind: type[Document], size: int) -> None:
    if size > kind.MAX_BYTES:
        raise UsageError(
            f"The {kind.SCHEMA} would take about {size:,} bytes, and the limit is"
            f" {kind.MAX_BYTES:,}. Use fewer cases or questions, or shorter ones."
        )


def write_document(path: Path, document: Document, mode: int = 0o666) -> None:
    write_atomically(path, encode_checked(document), mode)


def _layout(value: Any, indent: str) -> str:
    if not isinstance(value, dict | list | tuple) or _is_flat(value):
        return json.dumps(value, allow_nan=False)
    inner = indent + " "
    if isinstance(value, dict):
        rows = [f"{inner}{json.dumps(key)}: {_layout(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(rows) + f"\n{indent}}}"
    rows = [inner + _layout(item, inner) for item in value]
    return "[\n" + ",\n".join(rows) + f"\n{indent}]"


def _is_flat(value: Any) -> bool:
    """Say whether a value is a number, a list of numbers, or a small object of those."""
    if isinstance(value, dict):
        return len(value) <= _MAX_KEYS_ON_A_LINE and all(_is_flat(item) for item in value.values())
    if isinstance(value, list | tuple):
        return all(isinstance(item, int | float) for item in value)
    return isinstance(value, int | float)
