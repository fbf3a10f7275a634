"""Makes miniatures: an architecture and its settings, with few narrow layers and random weights."""

from mlx_referee.worker.miniatures.errors import MiniatureError
from mlx_referee.worker.miniatures.writer import architectures, write_miniature

__all__ = ["MiniatureError", "architectures", "write_miniature"]
