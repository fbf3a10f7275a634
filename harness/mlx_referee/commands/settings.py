"""Changes keys in challenge.toml, and keeps the organiser's comments and layout."""

from pathlib import Path
from typing import Any

import tomlkit

from mlx_referee.formats.challenge import FILE_NAME, Challenge
from mlx_referee.formats.text import read_text
from mlx_referee.storage.atomic import write_atomically


def update_settings(source: Path, **changes: Any) -> None:
    """Each change is a top-level value, or a table's new values. None removes a key."""
    settings: Any = tomlkit.parse(read_text(source / FILE_NAME, Challenge.MAX_BYTES))
    for name, change in changes.items():
        if not isinstance(change, dict):
            settings[name] = change
            continue
        settings.setdefault(name, tomlkit.table())
        for key, value in change.items():
            if value is None:
                settings[name].pop(key, None)
            else:
                settings[name][key] = value
    write_atomically(source / FILE_NAME, tomlkit.dumps(settings).encode())
