"""The first row of every track's description."""

import re
from pathlib import PurePath

from mlx_referee.formats.score import Row
from mlx_referee.formats.settings import Model


def model_row(model: Model) -> Row:
    """Name the model and its pin. Of a local path it gives the last part, in plain characters."""
    name = model.id or re.sub(r"[^A-Za-z0-9._-]+", "-", PurePath(model.path or "").name)[:96]
    pin = model.revision or model.sha256
    return Row("Model", (name or "a local folder") + (f" ({pin[:7]})" if pin else ""))
