"""Starts the workers of paired sessions, waits for a steady machine, and says who runs when."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from statistics import median
from time import monotonic, sleep
from typing import TypeVar

from mlx_referee.formats.timings import Schedule, Settling
from mlx_referee.measure.engine import Bench, Engine
from mlx_referee.measure.runtime import LOAD_WORK, LoadedRuntime, start_runtime
from mlx_referee.stats import significant
from mlx_referee.storage import trees
from mlx_referee.storage.cache import temporary_folder

T = TypeVar("T")
KERNEL_FOLDERS = ("mlx", ".nv")
"""Where in a worker's scratch folder MLX and CUDA keep what they have compiled."""
DRIFT = 1.15
"""A baseline that warms up this much slower than it usually does shows an unsteady machine."""
PAUSE_SECONDS = 2.0
PATIENCE = 0.25
"""A slow baseline alone, with no word from the device, may add this share to the run's time."""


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


class Pairing:
    """What a measurement's sessions share: compiled kernels, and the baseline's usual pace."""

    def __init__(self, bench: Bench, kernels: Path | None = None) -> None:
        self.bench, self._kernels = bench, kernels
        self._paces: list[float] = []
        self._began, self._waited = monotonic(), 0.0
        self._settling: Settling | None = None

    @contextmanager
    def loaded(
        self, engines: Sequence[Engine], seed: str, prime: Callable[[LoadedRuntime], object]
    ) -> Iterator[list[LoadedRuntime]]:
        """Load a fresh worker for each engine, side by side, and freeze each once it is ready.

        On a GPU each also runs `prime`, on public data, so that both compile at the same time.
        """
        from mlx_referee.isolation.caps import keeping_off  # scoring has no need of the sandboxes

        bench = self.bench

        def prepare(runtime: LoadedRuntime) -> None:
            compiles = self._reuse_kernels(runtime)
            runtime.load()
            if compiles or bench.device != "cpu":
                prime(runtime)
            runtime.freeze_between_turns()
            self._keep_kernels(runtime)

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
            for runtime in runtimes:
                runtime.watch_device()
            with keeping_off(bench.launcher.cores):
                yield runtimes
            for runtime in runtimes:
                runtime.count_card_memory()

    def settle(self, warm_up: Callable[[], tuple[T, float | None]]) -> T:
        """Warm up, and while the machine is slow or hot, pause and warm up again.

        `warm_up` also returns the baseline's pace, if it is there. Nothing that is timed has a say.
        """
        began, before, watch = None, self._settling, self.bench.watch
        while True:
            result, pace = warm_up()
            slowdown = pace / median(self._paces) if pace and len(self._paces) > 1 else 1.0
            throttled = watch is not None and watch.throttling()
            limit = math.inf if throttled else PATIENCE * (monotonic() - self._began)
            waited = 0.0 if began is None else monotonic() - began
            steady = slowdown <= DRIFT and not throttled
            if steady or self._waited + waited + PAUSE_SECONDS > min(
                limit, self.bench.settle_seconds
            ):
                break
            began = began or monotonic()
            sleep(PAUSE_SECONDS)
        self._waited += waited
        self._paces += [pace] if pace else []
        self._settling = Settling(
            waited_seconds=significant(waited + (before.waited_seconds if before else 0), 2),
            slow=slowdown > DRIFT or bool(before and before.slow),
            throttled=throttled or bool(before and before.throttled),
        )
        return result

    def take_settling(self) -> Settling | None:
        """Return what `settle` has found since the last session."""
        found, self._settling = self._settling, None
        return found

    def _kept(self, runtime: LoadedRuntime) -> Path | None:
        keeps = self.bench.reuses_kernels or self.bench.device != "cpu"
        return self._kernels / runtime.engine.side if keeps and self._kernels else None

    def _reuse_kernels(self, runtime: LoadedRuntime) -> bool:
        """Give the worker its side's kernels. Return whether it is the one to compile them."""
        if (kept := self._kept(runtime)) and kept.exists():
            trees.copy_files(kept, trees.list_files(kept, math.inf), runtime.worker.scratch)
        return kept is not None and not kept.exists()

    def _keep_kernels(self, runtime: LoadedRuntime) -> None:
        """Copy them from a side's first worker, which is frozen and has seen only public data."""
        if (kept := self._kept(runtime)) is None or kept.exists():
            return
        kept.mkdir()
        for name in KERNEL_FOLDERS:
            if (source := runtime.worker.scratch / name).is_dir() and not source.is_symlink():
                with suppress(trees.TreeError, OSError):  # then each worker compiles its own
                    names = trees.list_files(source, self.bench.limits.scratch_gb * 1e9 / 2)
                    trees.copy_files(source, names, kept / name)


@contextmanager
def open_pairing(bench: Bench) -> Iterator[Pairing]:
    from mlx_referee.isolation.devices import watch_device  # scoring has no need of the sandboxes

    with temporary_folder() as kernels, watch_device(bench.launcher, bench.device) as watch:
        yield Pairing(replace(bench, watch=watch), kernels)
