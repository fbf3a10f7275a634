"""Holds a worker still while the other side runs, and finds what it computed all the same."""

from time import monotonic
from typing import TYPE_CHECKING

from mlx_referee.errors import Code, RunError
from mlx_referee.measure.card_memory import CardMemory

if TYPE_CHECKING:
    from mlx_referee.isolation.devices import DeviceWatch
    from mlx_referee.isolation.tree import ProcessTree

_QUEUE_SECONDS = 60


class Freezer:
    def __init__(self, tree: "ProcessTree") -> None:
        self._tree = tree
        self._watch: DeviceWatch | None = None
        self._used_at_last_look = 0.0
        self._device_seconds = 0.0
        self.frozen = False
        self.card_memory = CardMemory(watch=None)

    def watch_device(self, watch: "DeviceWatch | None") -> None:
        """From now on, count what it leaves on the device. No other side may be running."""
        self._watch = watch
        self.card_memory = CardMemory(watch)
        self._used_at_last_look = self._used_seconds()

    def freeze(self) -> float:
        """Return the moment at which its work ended, on the host and on the device."""
        self._tree.freeze()
        ended = monotonic()
        if self._watch and self._watch.drain():  # work that it queued goes on while it is frozen
            ended = monotonic()
        ended = self._await_queue(ended)
        self.frozen = True
        self._used_at_last_look = self._tree.cpu_seconds() + self._device_seconds
        self._tree.check_while_frozen()  # a process that this finds is charged for all it has done
        return ended

    def prepare_to_thaw(self) -> None:
        """Do what takes time now, or it would be on the worker's clock."""
        self.card_memory.note_thaw()
        self._tree.check_while_frozen()

    def thaw(self) -> None:
        self.frozen = False
        self._tree.thaw()

    def take_seconds_used(self) -> float:
        """Return the processor and GPU time that it has used while frozen, each second once."""
        if not self.frozen:
            return 0.0
        before = self._used_at_last_look
        self._used_at_last_look = self._used_seconds()
        return self._used_at_last_look - before

    def _await_queue(self, ended: float) -> float:
        """Move `ended` on for as long as the device's count of the worker's time still grows.

        The other side must not start before that, or it would share the device with this work.
        """
        deadline = ended + _QUEUE_SECONDS
        counted = self._read_device_seconds()
        while self._read_device_seconds() > counted:
            counted = self._device_seconds
            ended = monotonic()
            if ended > deadline:
                raise RunError(Code.TIMEOUT, "The work that it left on the GPU did not end.")
        return ended

    def _used_seconds(self) -> float:
        return self._tree.cpu_seconds() + self._read_device_seconds()

    def _read_device_seconds(self) -> float:
        """The count never falls, or a worker could win time back by closing a queue."""
        if self._watch:
            self._device_seconds = max(self._device_seconds, self._watch.busy_seconds(self._tree))
        return self._device_seconds
