"""Starts the workers of paired sessions, waits for a steady machine, and says who runs when."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import cycle
from time import monotonic, sleep
from typing import TypeVar

from mlx_referee.errors import RunError
from mlx_referee.formats.timings import Schedule, Settling
from mlx_referee.measure.engine import Bench, Engine, blaming
from mlx_referee.measure.kernels import keep_kernels, keeping_kernels, must_compile
from mlx_referee.measure.runtime import LOAD_WORK, LoadedRuntime, start_runtime
from mlx_referee.stats import significant

T = TypeVar("T")
Prime = Callable[[LoadedRuntime], object]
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
    """What a measurement's sessions share: loaded workers, and the baseline's usual pace."""

    def __init__(self, bench: Bench, sessions: int = 1) -> None:
        """With several `sessions`, workers may be loaded ahead, and `close` must be called."""
        self.bench, self._unloaded = bench, sessions
        self._waiting: deque[tuple[ExitStack, list[LoadedRuntime]]] = deque()
        self._paces: list[float] = []
        self._began, self._waited = monotonic(), 0.0
        self._settling: Settling | None = None

    @contextmanager
    def loaded(
        self, engines: Sequence[Engine], seed: str, prime: Prime
    ) -> Iterator[list[LoadedRuntime]]:
        """Give a fresh worker for each engine, loaded and frozen.

        On a GPU each has also run `prime`, on public data, so that all compile at the same time.
        """
        from mlx_referee.isolation.caps import keeping_off  # scoring has no need of the sandboxes

        if not self._waiting:
            self._load(engines, seed, prime)
        stack, runtimes = self._waiting.popleft()
        with stack:
            for runtime in runtimes:
                runtime.watch_device()
            with keeping_off(self.bench.launcher.cores):
                yield sorted(runtimes, key=lambda runtime: engines.index(runtime.engine))
            for runtime in runtimes:
                runtime.count_card_memory()

    def close(self) -> None:
        """End the workers whose sessions never came."""
        with ExitStack() as stack:
            while self._waiting:
                stack.push(self._waiting.pop()[0])

    def _load(self, engines: Sequence[Engine], seed: str, prime: Prime) -> None:
        """Load the workers of the next sessions side by side. No other worker is alive by now."""
        started: list[tuple[ExitStack, list[LoadedRuntime]]] = []
        benches, futures = self._benches(engines), []
        with ExitStack() as stack:
            with ThreadPoolExecutor(len(benches) * len(engines)) as pool:
                try:
                    for bench, order in zip(benches, alternating(engines), strict=False):
                        own = stack.enter_context(ExitStack())
                        pair = [own.enter_context(start_runtime(bench, e, seed)) for e in order]
                        started.append((own, pair))
                        futures += [pool.submit(self._prepare, each, prime) for each in pair]
                    for future in futures:
                        future.result()
                except BaseException:  # a signal too: no thread may be left waiting on its worker
                    for runtime in (each for _, pair in started for each in pair):
                        runtime.worker.tree.abort()
                    raise
            runtimes = [each for _, pair in started for each in pair]
            self._await_idle(runtimes)
            for runtime in runtimes[len(engines) :]:
                runtime.worker.tree.move_to(self.bench.launcher.cores)
            self._waiting += started
            stack.pop_all()
        self._unloaded -= len(benches)
        self.bench.progress.advance(LOAD_WORK * len(runtimes))

    def _benches(self, engines: Sequence[Engine]) -> list[Bench]:
        """Return a bench for each session to load now. Each has cores of its own to load on."""
        bench = self.bench
        if len(engines) == 1 or any(must_compile(bench, engine) for engine in engines):
            return [bench]
        spare = bench.spare_cores[: max(self._unloaded - 1, 0)]
        return [bench, *(replace(bench, launcher=replace(bench.launcher, cores=c)) for c in spare)]

    def _prepare(self, runtime: LoadedRuntime, prime: Prime) -> None:
        compiles = must_compile(self.bench, runtime.engine)
        runtime.load()
        if compiles or self.bench.device != "cpu":
            prime(runtime)
        runtime.freeze_between_turns()
        if compiles:
            keep_kernels(self.bench, runtime.engine, runtime.worker.scratch)

    def _await_idle(self, runtimes: Sequence[LoadedRuntime]) -> None:
        """Wait for the work that loading left on the device, or the first to run would pay."""
        if (watch := self.bench.watch) is None:
            return
        try:
            watch.drain()
        except RunError:
            for runtime in runtimes:
                if runtime.engine.side == "candidate":
                    runtime.worker.tree.kill()
            if baselines := [each.engine for each in runtimes if each.engine.side == "baseline"]:
                with blaming(baselines[0]):
                    watch.drain()  # if the device is idle now, that work was the candidate's
            raise

    def settle(self, warm_up: Callable[[], tuple[T, float | None]]) -> T:
        """Warm up, and while the machine is slow or hot, pause and warm up again.

        `warm_up` also returns the baseline's pace, if it is there. Nothing that is timed has a say.
        """
        began, before, watch = None, self._settling, self.bench.watch
        # On a busy host, paces jump between a fast and a slow kind. Both of them are usual.
        usual = sorted(self._paces)[len(self._paces) * 3 // 4] if len(self._paces) > 1 else math.inf
        while True:
            result, pace = warm_up()
            self._paces += [pace] if pace and began is None else []
            slowdown = (pace or 0) / usual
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


@contextmanager
def open_pairing(bench: Bench, sessions: int = 1) -> Iterator[Pairing]:
    from mlx_referee.isolation.devices import watch_device  # scoring has no need of the sandboxes

    with (
        keeping_kernels(bench) as keeping,
        watch_device(bench.launcher, bench.device) as watch,
        closing(Pairing(replace(keeping, watch=watch), sessions)) as pairing,
    ):
        yield pairing
