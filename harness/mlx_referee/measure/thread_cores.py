"""Gives each of a worker's two busiest threads one of its two cores. Any others still have both.

Left alone, Linux runs them where it likes, and keeps to its choice for a while. Equal sides then
differ for a whole session. But a new thread gets the cores of the one that starts it, so holding
would slow a side that starts any.
"""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Self

from mlx_referee.measure.runtime import LoadedRuntime

_MOST_ON_ENDED_THREADS = 0.1
"""The share of an opening, beyond which a side is taken to start threads for its requests."""
_MOST_ON_NEW_THREADS = 0.005
"""The share of a session, beyond which it was spoilt by holding."""


@dataclass(frozen=True)
class _ProcessorTime:
    total: float
    """This has the threads that have ended too."""
    by_thread: Mapping[int, float]

    @classmethod
    def of(cls, runtime: LoadedRuntime) -> Self:
        tree = runtime.worker.tree
        return cls(by_thread=tree.thread_seconds(), total=tree.cpu_seconds())

    def since(self, before: Self) -> "_ProcessorTime":
        used = {each: now - before.by_thread.get(each, 0) for each, now in self.by_thread.items()}
        return _ProcessorTime(self.total - before.total, used)

    def has_more_beside(self, threads: Mapping[int, float], share: float) -> bool:
        """Say whether over this share of it was on other threads than these."""
        on_these = sum(self.by_thread.get(each, 0) for each in threads)
        return self.total - on_these > share * self.total


class ThreadHolder:
    """For sides that are trusted, since one could set its cores itself."""

    def __init__(self, cores: Sequence[int], *, is_wanted: bool = True) -> None:
        """`cores` are the workers'. With none, they have all."""
        self._cores: Sequence[int] = ()
        if is_wanted and sys.platform == "linux":
            self._cores = cores or sorted(os.sched_getaffinity(0))
        self._busiest: dict[LoadedRuntime, list[int]] = {}
        self.has_given_up = False
        """Whether a side has started threads while it was held. That session must not count."""

    @property
    def _is_on(self) -> bool:
        return len(self._cores) == 2 and not self.has_given_up

    @contextmanager
    def watching(self, runtime: LoadedRuntime) -> Iterator[None]:
        """See which of its threads do the work within this."""
        if not self._is_on:
            yield
            return
        before = _ProcessorTime.of(runtime)
        yield
        used = _ProcessorTime.of(runtime).since(before)
        if not used.has_more_beside(used.by_thread, _MOST_ON_ENDED_THREADS):
            ranked = sorted(used.by_thread, key=used.by_thread.__getitem__, reverse=True)
            self._busiest[runtime] = ranked[:2]

    @contextmanager
    def holding(self, runtimes: Sequence[LoadedRuntime]) -> Iterator[None]:
        """Hold the threads of all these frozen workers in the same way, or else of none."""
        threads_by_side = [self._busiest.pop(runtime, []) for runtime in runtimes]
        if not (self._is_on and all(threads_by_side)):
            yield
            return
        for threads in threads_by_side:
            self._hold(threads)
        at_the_start = {runtime: _ProcessorTime.of(runtime) for runtime in runtimes}
        yield
        for runtime, before in at_the_start.items():
            used = _ProcessorTime.of(runtime).since(before)
            self.has_given_up |= used.has_more_beside(before.by_thread, _MOST_ON_NEW_THREADS)

    def _hold(self, threads: Sequence[int]) -> None:
        if sys.platform == "linux":
            for thread, core in zip(threads, reversed(self._cores), strict=False):
                with suppress(OSError):  # it has ended
                    os.sched_setaffinity(thread, [core])
