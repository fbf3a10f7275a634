"""The trusted role that watches a CUDA card, by timing a tiny kernel on it."""

from statistics import median
from time import monotonic
from typing import Any

from mlx_referee.worker.backend import start_mlx

QUIET_SECONDS = 0.001
"""A tiny kernel takes longer than this if it has to wait for another process's time slice."""
QUIET_TRIES = 2


class CardProbe:
    def start(self, device: str) -> None:
        """Learn how long the kernel takes while no side has been started."""
        start_mlx(device)
        import mlx.core as mx

        self._mx: Any = mx
        self._one = mx.ones(1)
        usual = median(self._probe() for _ in range(50))
        self._quiet = max(3 * usual, QUIET_SECONDS)

    def wait_until_idle(self, patience: float) -> bool | None:
        """Say whether the card was busy, or return None if it still is."""
        deadline = monotonic() + patience
        quiet_in_a_row = 0
        tries = 0
        while quiet_in_a_row < QUIET_TRIES:
            if monotonic() > deadline:
                return None
            if self._probe() < self._quiet:
                quiet_in_a_row += 1
            else:
                quiet_in_a_row = 0
            tries += 1
        return tries > QUIET_TRIES

    def used_bytes(self) -> int:
        info = self._mx.device_info()
        return int(info.get("total_memory", 0) - info.get("free_memory", 0))

    def _probe(self) -> float:
        began = monotonic()
        self._mx.eval(self._one + self._one)
        return monotonic() - began
