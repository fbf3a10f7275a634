"""The rows of a JSON Lines file, or of a JSON list that may lie under a key."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from mlx_referee.errors import DocumentError
from mlx_referee.formats.parsing import parse_json
from mlx_referee.formats.versions import is_newer


def json_rows(text: str, path: Path, noun: str, keys: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Each row, after its place in words."""
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if len(lines) > 1 and re.fullmatch(r"\s*\{.*\}\s*", lines[0][1]):
        for number, line in lines:
            yield f"line {number}", parse_json(line, f"{path}: line {number}")
        return
    data = parse_json(text, path)
    if isinstance(data, dict):
        if is_newer("questions", data):
            raise DocumentError(path, "schema_version: is newer than this referee. Upgrade it.")
        lists = [value for key, value in data.items() if key.lower() in keys]
        data = lists[0] if len(lists) == 1 else [data]
    if not isinstance(data, list):
        raise DocumentError(path, f'must be a list of {noun}s, or have one under "cases".')
    for number, row in enumerate(data, start=1):
        yield f"{noun} {number}", row
