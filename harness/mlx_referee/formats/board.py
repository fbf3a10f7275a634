"""What a leaderboard stores."""

from mlx_referee.formats.types import Document

DOCUMENTS: tuple[type[Document], ...] = ()
