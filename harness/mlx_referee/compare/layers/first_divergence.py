"""A comparison's `divergence`, as it follows from its records. Pure."""

from collections.abc import Sequence

from mlx_referee.formats.comparison import ModelRecord
from mlx_referee.formats.divergence import Divergence


def first_divergence(models: Sequence[ModelRecord]) -> Divergence | None:
    for model in models:
        if model.layer_search and model.layer_search.divergence:
            return model.layer_search.divergence
    return None
