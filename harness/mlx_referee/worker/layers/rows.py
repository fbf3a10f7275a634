"""Reads a framework's array as one row for each position, and measures rows against each other."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mlx_referee.sampling import Floats
from mlx_referee.worker.layers.frameworks import Framework

_FAR = 1e15
"""It stands for what is not finite. A row of them still has a finite length in float32."""
_TINY = 1e-20


@dataclass(frozen=True)
class RowReader:
    framework: Framework
    tokens: int

    def has_rows(self, value: Any, *, of_floats: bool = True) -> bool:
        return (
            isinstance(value, self.framework.array_class)
            and self.tokens in getattr(value, "shape", ())[:-1]
            and self.framework.is_float(value) == of_floats
        )

    def rows(self, array: Any) -> Any:
        values = np.moveaxis(self.framework.to_numpy(array), self._axis(array), 0)
        return values.reshape(self.tokens, -1)

    def in_place_of(self, array: Any, rows: Floats) -> Any:
        axis = self._axis(array)
        others = [length for index, length in enumerate(array.shape) if index != axis]
        values = np.moveaxis(rows.reshape(self.tokens, *others), 0, axis)
        return self.framework.like(array, np.ascontiguousarray(values))

    def _axis(self, array: Any) -> int:
        return list(array.shape).index(self.tokens)


def bounded(rows: Floats) -> Floats:
    clipped: Floats = np.clip(np.nan_to_num(rows, nan=_FAR), -_FAR, _FAR)
    return clipped


def relative_errors(rows: Floats, recorded: Floats) -> Floats:
    """Give each row's distance from the recorded one, as a share of that one's length."""
    recorded = bounded(recorded)
    distances = np.linalg.norm(bounded(rows) - recorded, axis=-1).astype(np.float64)
    errors: Floats = distances / np.maximum(np.linalg.norm(recorded, axis=-1), _TINY)
    return errors
