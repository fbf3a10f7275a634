"""Turns Ctrl-C, SIGTERM and SIGHUP into one exception, and holds it back during clean-up."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_held: list[list[int]] = []
"""For each `uninterrupted` block that is open, the signals that arrived within it."""


class Interrupted(KeyboardInterrupt):
    """A KeyboardInterrupt, because asyncio and other libraries let that one through."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number
        self.exit = 128 + number


def _interrupt(number: int, _frame: FrameType | None = None) -> None:
    if _held:
        _held[-1].append(number)
    else:
        raise Interrupted(number)


@contextmanager
def raising_on_signals() -> Iterator[None]:
    """Raise Interrupted at each of the signals within the block."""
    previous = {number: signal.getsignal(number) for number in _SIGNALS}
    for number, handler in previous.items():
        is_under_nohup = number == signal.SIGHUP and handler == signal.SIG_IGN
        if not is_under_nohup:
            signal.signal(number, _interrupt)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Finish the block even if the user presses Ctrl-C again; the signal is raised after it."""
    if threading.current_thread() is not threading.main_thread():  # signals reach no other
        yield
        return
    _held.append([])
    try:
        yield
    finally:
        if pending := _held.pop():
            _interrupt(pending[0])
