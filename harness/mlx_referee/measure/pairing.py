"""Starts the workers of a paired session, and decides who runs when."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import cycle
from typing import TypeVar

from mlx_referee.formats.timings import Schedule
from mlx_referee.measure.engine import Bench, Engine
from mlx_referee.measure.runtime import LOAD_WORK, LoadedRuntime, start_runtime

T = TypeVar("T")


def orders(indexes: Iterable[int], baseline: Engine, candidate: Engine) -> Iterator[list[Engine]]:
    """Yield each session's order, which alternates on a machine and between machines."""
    for turn, _ in enumerate(indexes := list(indexes), start=min(indexes)):
        yield [candidate, baseline] if turn % 2 else [baseline, candidate]


def groups(order: Sequence[Engine], schedule: Schedule) -> list[Sequence[Engine]]:
    """Return the engines that are loaded at the same time."""
    return [order] if schedule == "interleaved" else [[engine] for engine in order]


def alternating(sides: Sequence[T]) -> Iterator[Sequence[T]]:
    """Yield A B, then B A, without end, so that a steady drift favours neither."""
    return cycle((sides, sides[::-1]))


@contextmanager
def loaded_together(
    bench: Bench, engines: Sequence[Engine], seed: str, prime: Callable[[LoadedRuntime], object]
) -> Iterator[list[LoadedRuntime]]:
    """Load a fresh worker for each engine, side by side. Each is frozen as soon as it is ready.

    On a GPU, each also runs `prime`, so that both compile their kernels at the same time.
    """

    def prepare(runtime: LoadedRuntime) -> None:
        runtime.load()
        if bench.device != "cpu":
            prime(runtime)
        runtime.freeze_between_turns()

    with ExitStack() as stack:
        runtimes = [stack.enter_context(start_runtime(bench, e, seed)) for e in engines]
        with ThreadPoolExecutor(len(runtimes)) as pool:
            futures = [pool.submit(prepare, runtime) for runtime in runtimes]
            try:
                for future in futures:
                    future.result()
            except BaseException:  # a signal too: no thread may be left waiting on its worker
                for runtime in runtimes:
                    runtime.worker.tree.abort()
                raise
        bench.progress.advance(LOAD_WORK * len(runtimes))
        yield runtimes
