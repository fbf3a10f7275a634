"""Changes keys in challenge.toml, and keeps the organiser's comments and layout."""

from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import AoT

from mlx_referee.formats.challenge import FILE_NAME, Challenge
from mlx_referee.formats.documents import to_document
from mlx_referee.formats.parsing import parse_toml
from mlx_referee.formats.text import read_unicode
from mlx_referee.storage.files import write_atomically


def update_settings(source: Path, **changes: Any) -> None:
    """Set top-level values, or values within a table. None removes a key."""
    path = source / FILE_NAME
    settings: Any = tomlkit.parse(read_unicode(path, Challenge.MAX_BYTES))
    _change(settings, changes)
    content = tomlkit.dumps(settings)
    to_document(Challenge, parse_toml(content, path), f"the new {FILE_NAME}")  # only to check it
    write_atomically(path, content.encode())


def _key_as_typed(table: Any, name: str) -> str:
    """Return a key as the organiser spelled it, which may be with capitals."""
    return next((typed for typed in table if typed.lower() == name), name)


def _change(table: Any, changes: dict[str, Any]) -> None:
    for name, value in changes.items():
        key = _key_as_typed(table, name)
        if isinstance(value, dict):
            table.setdefault(key, tomlkit.table())
            _change(table[key], value)
        elif isinstance(table.get(key), AoT) and len(table[key]) == len(value):
            # New values for each table of an array, in order. Any other list replaces the array.
            for inner_table, inner_changes in zip(table[key], value, strict=True):
                _change(inner_table, inner_changes)
        elif value is None:
            table.pop(key, None)
        else:
            table[key] = value
