"""What is done at a tap: its values are recorded, or measured against a recording."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mlx_referee.layer_taps import ReplayRequest, TapReading
from mlx_referee.sampling import Floats
from mlx_referee.worker.layers.routing import Routing, is_rerouted
from mlx_referee.worker.layers.rows import bounded, relative_errors


class TapListener:
    """This one does nothing, for a pass that is only outlined."""

    def hear(
        self, tap: str, rows: Floats, positions: Sequence[int], routing: Routing | None = None
    ) -> Floats | None:
        """Take the rows of these positions. Return those to go on with, if they are others."""
        return None

    def has_had_enough(self) -> bool:
        return False


class TapRecorder(TapListener):
    def __init__(self, folder: Path, most_bytes: int) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        self._folder = folder
        self._room_bytes = most_bytes

    def hear(
        self, tap: str, rows: Floats, positions: Sequence[int], routing: Routing | None = None
    ) -> None:
        np.save(self._folder / f"{tap}.npy", rows)
        self._room_bytes -= rows.nbytes
        if routing:
            routing.save(self._folder / f"{tap}.npz")

    def has_had_enough(self) -> bool:
        return self._room_bytes <= 0


class TapReplayer(TapListener):
    def __init__(self, request: ReplayRequest) -> None:
        self._request = request
        self._folder = Path(request.recording)
        self._random = np.random.default_rng(0)
        self.readings: dict[str, TapReading] = {}

    def hear(
        self, tap: str, rows: Floats, positions: Sequence[int], routing: Routing | None = None
    ) -> Floats | None:
        path = self._folder / f"{tap}.npy"
        recorded = np.load(path) if path.exists() else None
        if recorded is None or recorded.shape != rows.shape:
            return None
        errors = relative_errors(rows, recorded)
        is_over = errors > self._request.limits.get(tap, np.inf)
        self.readings[tap] = TapReading(
            tap=tap,
            worst=float(errors.max()),
            median=float(np.median(errors)),
            positions=len(errors),
            positions_over=int(is_over.sum()),
            first_over=positions[int(is_over.argmax())] if is_over.any() else None,
            is_rerouted=routing is not None
            and self._is_rerouted(tap, routing, bounded(rows) - bounded(recorded), is_over),
        )
        return self._nudged(recorded)

    def _nudged(self, recorded: Floats) -> Floats:
        if not self._request.nudge:
            return recorded
        noise = 2 * self._random.random(recorded.shape, dtype=np.float32) - 1
        return recorded + recorded * noise * np.float32(self._request.nudge)

    def _is_rerouted(
        self, tap: str, own: Routing, changes: Floats, is_over: NDArray[np.bool_]
    ) -> bool:
        """Say whether routing explains most of the sampled positions that are over the limit."""
        path = self._folder / f"{tap}.npz"
        if not path.exists():
            return False
        recorded = Routing.load(path)
        explained = [
            is_rerouted(own, recorded, row, changes[position], self._request.limits[tap])
            for row, position in enumerate(self._request.tapped.positions)
            if is_over[position]
        ]
        return 2 * sum(explained) > len(explained)
