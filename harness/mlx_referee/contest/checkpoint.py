"""A challenge's model. A fault in its `[model]` table is reported as one of challenge.toml."""

from pathlib import Path

from mlx_referee.errors import DocumentError
from mlx_referee.formats.challenge import FILE_NAME
from mlx_referee.formats.settings import Model
from mlx_referee.models.checkpoints import Checkpoint, ModelError, get_checkpoint
from mlx_referee.progress import Progress


def challenge_checkpoint(model: Model, source: Path, progress: Progress) -> Checkpoint:
    try:
        return get_checkpoint(model, source, progress)
    except ModelError as error:
        raise DocumentError(source / FILE_NAME, str(error)) from None
