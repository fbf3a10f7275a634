"""Starts the workers of paired sessions, and loads those of later sessions ahead of time."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from time import monotonic
from typing import TYPE_CHECKING

from mlx_referee.errors import RunError
from mlx_referee.measure.alternation import alternating
from mlx_referee.measure.bench import LOAD_WORK, Bench
from mlx_referee.measure.engine import Engine, blaming
from mlx_referee.measure.kernels import with_a_run_folder
from mlx_referee.measure.runtime import LoadedRuntime, start_runtime, threads_for

if TYPE_CHECKING:
    from mlx_referee.isolation.devices import DeviceWatch

Cores = tuple[int, ...]
Prime = Callable[[LoadedRuntime], object]
"""Has a worker that has just loaded compile its kernels, if it needs to, on public data."""


@dataclass(frozen=True)
class _SessionWorkers:
    runtimes: list[LoadedRuntime]
    stack: ExitStack
    """Closing it ends them."""

    def start(self, bench: Bench, engine: Engine) -> LoadedRuntime:
        runtime = self.stack.enter_context(start_runtime(bench, engine))
        self.runtimes.append(runtime)
        return runtime


class Pairing:
    """Supplies fresh workers for each of a measurement's sessions."""

    def __init__(
        self,
        bench: Bench,
        watch: "DeviceWatch | None" = None,
        sessions: int = 1,
        spare_cores: Sequence[Cores] = (),
    ) -> None:
        """On each of `spare_cores` a later session may load ahead. `close` must then be called."""
        self.bench = bench
        self.watch = watch
        self.sessions_to_load = sessions
        self.load_seconds = 0.0
        """How long it has taken so far to get workers ready."""
        self.latest_load_seconds = 0.0
        self._spare_cores = spare_cores
        self._waiting: deque[_SessionWorkers] = deque()

    @property
    def sessions_waiting(self) -> int:
        return len(self._waiting)

    @contextmanager
    def loaded(self, engines: Sequence[Engine], prime: Prime) -> Iterator[list[LoadedRuntime]]:
        """Give a fresh worker for each engine, loaded, primed and frozen."""
        from mlx_referee.isolation.caps import keeping_off  # scoring has no need of the sandboxes

        if not self._waiting:
            began = monotonic()
            self._load(engines, prime)
            self.latest_load_seconds = monotonic() - began
            self.load_seconds += self.latest_load_seconds
        workers = self._waiting.popleft()
        with workers.stack:
            for runtime in workers.runtimes:
                runtime.clock.freezer.watch_device(self.watch)
            with keeping_off(self.bench.launcher.cores):
                yield sorted(workers.runtimes, key=lambda runtime: engines.index(runtime.engine))

    def close(self) -> None:
        """End the workers whose sessions never came."""
        with ExitStack() as stack:
            while self._waiting:
                stack.push(self._waiting.pop().stack)

    def _load(self, engines: Sequence[Engine], prime: Prime) -> None:
        """Load the workers of the next sessions side by side. No other worker is alive by now."""
        count = self._sessions_at_once(engines)
        benches = self._benches(count, len(engines))
        with ExitStack() as stack:
            sessions = [_SessionWorkers([], stack.enter_context(ExitStack())) for _ in range(count)]
            with ThreadPoolExecutor(count * len(engines)) as pool:
                starts = [
                    pool.submit(session.start, next(benches), engine)
                    for session, order in zip(sessions, alternating(engines), strict=False)
                    for engine in order
                ]
                runtimes = [start.result() for start in starts]
            with threads_for([runtime.worker for runtime in runtimes]) as pool:
                list(pool.map(LoadedRuntime.load, runtimes))
                each_of = pool.map if self._has_cores_for_two() else map
                list(each_of(partial(self._prepare, prime=prime), runtimes))
            self._await_idle(runtimes)
            for runtime in runtimes if self._spare_cores else ():
                runtime.worker.tree.move_to(self.bench.launcher.cores)
            self._waiting += sessions
            stack.pop_all()
        self.sessions_to_load -= count
        self.bench.progress.advance(LOAD_WORK * len(runtimes))

    def _sessions_at_once(self, engines: Sequence[Engine]) -> int:
        if len(engines) == 1 or any(self.bench.kernels.awaits(engine) for engine in engines):
            return 1
        return min(max(self.sessions_to_load, 1), 1 + len(self._spare_cores))

    def _benches(self, sessions: int, sides: int) -> Iterator[Bench]:
        """Give each worker's, with the cores that it loads on.

        Those may decide where its memory lies, so a session's workers share theirs. Only a lone
        session's spread out, since all else waits for them.
        """
        bench = self.bench
        launchers = [replace(bench.launcher, cores=cores) for cores in self._spare_cores]
        benches = [bench, *(replace(bench, launcher=launcher) for launcher in launchers)]
        if sessions == 1:
            return cycle(benches)
        return (each for each in benches for _ in range(sides))

    def _has_cores_for_two(self) -> bool:
        """BLAS threads spin, so two workers with too many of them are very slow together."""
        from mlx_referee.isolation.caps import usable_cores  # scoring has no need of the sandboxes

        launcher = self.bench.launcher
        return self.bench.on_gpu or 2 * launcher.threads <= (len(launcher.cores) or usable_cores())

    def _prepare(self, runtime: LoadedRuntime, prime: Prime) -> None:
        is_first = self.bench.kernels.awaits(runtime.engine)
        prime(runtime)
        runtime.freeze_between_stints()
        if is_first:
            runtime.keep_kernels()

    def _await_idle(self, runtimes: Sequence[LoadedRuntime]) -> None:
        """Wait for the work that loading left on the device, or the first to run would pay."""
        if self.watch is None:
            return
        try:
            self.watch.drain()
        except RunError:
            for runtime in runtimes:
                if runtime.engine.side == "candidate":
                    runtime.worker.tree.kill()
            if baselines := [each.engine for each in runtimes if each.engine.side == "baseline"]:
                with blaming(baselines[0]):
                    self.watch.drain()  # if the device is idle now, that work was the candidate's
            raise


@contextmanager
def open_pairing(
    bench: Bench, sessions: int = 1, spare_cores: Sequence[Cores] = ()
) -> Iterator[Pairing]:
    """A side's workers share what its first one compiled."""
    from mlx_referee.isolation.devices import watch_device  # scoring has no need of the sandboxes

    with ExitStack() as stack:
        bench = replace(bench, kernels=stack.enter_context(with_a_run_folder(bench.kernels)))
        watch = stack.enter_context(watch_device(bench.launcher, bench.device))
        yield stack.enter_context(closing(Pairing(bench, watch, sessions, spare_cores)))
