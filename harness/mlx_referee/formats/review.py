"""review.json: the four checks on a draft submission."""

from mlx_referee.formats.types import Document

DOCUMENTS: tuple[type[Document], ...] = ()
