"""The first row of every track's description."""

import re
from pathlib import PurePath

from mlx_referee.formats.score import Row
from mlx_referee.formats.settings import Model

_LONGEST_FOLDER_NAME = 96


def model_row(model: Model) -> Row:
    """Name the model and its pin."""
    name = model.id or _folder_name(model.path or "") or "a local folder"
    if pin := model.revision or model.sha256:
        return Row("Model", f"{name} ({pin[:7]})")
    return Row("Model", name)


def _folder_name(path: str) -> str:
    """Return the last part of a local path, in plain characters."""
    return re.sub(r"[^A-Za-z0-9._-]+", "-", PurePath(path).name)[:_LONGEST_FOLDER_NAME]
