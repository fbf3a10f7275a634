"""Finds how much of a GPU's own memory a worker held, from the card's total alone."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mlx_referee.isolation.devices import DeviceWatch
    from mlx_referee.isolation.tree import ProcessTree


class CardMemory:
    """Only one worker runs at a time, so what the total gains during its stints is its own."""

    def __init__(self, watch: "DeviceWatch | None") -> None:
        self._watch = watch
        self._total_at_thaw = 0
        self._growth = 0
        self._most_growth = 0

    def note_thaw(self) -> None:
        self._total_at_thaw = self._total()

    def note_freeze(self) -> None:
        if self._total_at_thaw:
            self._growth += self._total() - self._total_at_thaw
            self._most_growth = max(self._most_growth, self._growth)

    def peak_bytes(self, tree: "ProcessTree") -> int:
        """End the worker, to see how much that frees. Without a card, return 0 and leave it."""
        before = self._total()
        if not before:
            return 0
        tree.kill()
        freed = max(before - self._total(), 0)
        return freed + self._most_growth - self._growth

    def _total(self) -> int:
        return self._watch.used_bytes() if self._watch else 0
