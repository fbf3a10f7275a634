"""Tells a fault of a router from one of the experts.

No two libraries divide a router from its mixture in the same way. But all hand the experts the
numbers of those that were chosen, and MLX's experts give each one's output.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from mlx_referee.sampling import Floats
from mlx_referee.worker.layers.rows import bounded, relative_errors

_UNEXPLAINED = 0.1
"""Other shares of the same experts explain a difference if they leave at most this much of it."""


@dataclass(frozen=True)
class Routing:
    """It has a row for each of the sampled positions."""

    chosen: Any
    """The experts' numbers, in rising order."""
    outputs: Floats | None
    """Each chosen expert's own output, if the library shows it."""

    @classmethod
    def of(cls, chosen: Any, result: Floats | None, width: int) -> Self:
        order = np.argsort(chosen, axis=1)
        outputs = None
        if result is not None and result.shape[1] == chosen.shape[1] * width:
            by_expert = bounded(result).reshape(*chosen.shape, width)
            outputs = np.take_along_axis(by_expert, order[..., None], axis=1)
        return cls(np.take_along_axis(chosen, order, axis=1), outputs)

    def save(self, path: Path) -> None:
        outputs = np.empty(0) if self.outputs is None else self.outputs
        np.savez(path, chosen=self.chosen, outputs=outputs)

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as stored:
            outputs = stored["outputs"]
            return cls(stored["chosen"], outputs if outputs.size else None)


def is_rerouted(own: Routing, recorded: Routing, row: int, change: Floats, limit: float) -> bool:
    """Say whether routing explains the `change` in a mixture's output at one position."""
    if not np.array_equal(own.chosen[row], recorded.chosen[row]):
        return True
    outputs = [each.outputs[row] for each in (own, recorded) if each.outputs is not None]
    if not outputs or outputs[0].shape[1] != len(change):
        return False
    if relative_errors(outputs[0], outputs[-1]).max() > limit:
        return False
    experts = outputs[0].T.astype(np.float64)
    shares = np.linalg.lstsq(experts, change, rcond=None)[0]
    return bool(np.linalg.norm(change - experts @ shares) <= _UNEXPLAINED * np.linalg.norm(change))
