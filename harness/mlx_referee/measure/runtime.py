"""Starts an engine's worker, and loads its runtime there."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from mlx_referee.errors import Code, RunError
from mlx_referee.measure.bench import LOAD_WORK, Bench
from mlx_referee.measure.clock import WorkerClock
from mlx_referee.measure.engine import Engine, blaming
from mlx_referee.measure.origin import Import, require_own_modules
from mlx_referee.measure.server_workers import start_server_worker
from mlx_referee.models.own_code import refuse_own_code
from mlx_referee.storage.kernel_archives import leave_mark
from mlx_referee.storage.page_cache import make_cold
from mlx_referee.storage.weights import weight_mounts

if TYPE_CHECKING:
    from mlx_referee.isolation.caps import Usage
    from mlx_referee.isolation.client import Worker

T = TypeVar("T")
_LEAST_START_SECONDS = 120
_MOST_KERNEL_GB = 0.5
_log = logging.getLogger(__name__)


class LoadedRuntime:
    """An engine in its worker. A driver talks to the `worker`, on its `clock`."""

    def __init__(self, worker: "Worker", engine: Engine, bench: Bench) -> None:
        self._bench = bench
        self.worker = worker
        self.engine = engine
        self.clock = WorkerClock(worker.tree, engine, bench.limits, bench.run_time)
        self.load_seconds = 0.0
        self.imports: list[Import] = []

    def load(self) -> None:
        engine = self.engine
        if self._bench.cold_files:
            self.make_files_cold()
        arguments: dict[str, Any] = {"weights": str(engine.weights)}
        if self._bench.role == "completions":
            arguments["options"] = engine.options
        try:
            with self.clock.loading() as seconds:
                self.worker.call("load", type(None), seconds, **arguments)
        except RunError as error:
            # Only the organiser's own engine is believed: a submission could say the same.
            if self._bench.is_contest and engine.side == "baseline" and not engine.is_rival:
                refuse_own_code(error.detail, is_contest=True)
            raise
        self.load_seconds = self.clock.elapsed
        _log.debug("The %s loaded in %.1f s.", engine.side, self.load_seconds)
        if engine.modules and not engine.server:
            folders = [str(folder) for folder in engine.packages]
            modules = sorted(engine.modules)
            self.imports = self.ask("imports", list[Import], folders=folders, modules=modules)
            require_own_modules(engine, self.imports)

    def ask(self, op: str, kind: type[T], **arguments: Any) -> T:
        """Put one question to the worker. Call this only between requests."""
        self.clock.restart()
        with self.clock.on_clock() as deadline:
            self.worker.send(op, deadline, **arguments)
            return self.worker.receive(kind, deadline)

    def freeze_between_stints(self) -> None:
        self.enforce_caps()
        self.clock.freeze_between_stints()

    def keep_kernels(self) -> None:
        """Keep what it has compiled. It must be at rest, and have seen only public data."""
        keep_kernels(self._bench, self.engine, self.worker)

    def make_files_cold(self) -> None:
        """Evict the worker's files from the page cache, and any copy that it made of them."""
        for path in (*weight_mounts(self.engine.weights), self.engine.code, self.worker.scratch):
            make_cold(path)

    def enforce_caps(self) -> "Usage":
        with blaming(self.engine):
            return self.worker.tree.enforce()

    def restart_peak_memory(self) -> None:
        with blaming(self.engine):
            self.worker.tree.restart_peak()

    def peak_memory_bytes(self) -> int:
        """That of a server at a URL is not known."""
        usage = self.enforce_caps()
        return 0 if self.engine.is_at_a_url else usage.peak_memory_bytes

    def disk_bytes_read(self) -> int | None:
        return self.worker.tree.disk_bytes_read()

    def count_card_memory(self) -> int:
        """Return the most that it held on a GPU's card. Finding that out may end the worker."""
        peak_bytes = self.clock.freezer.card_memory.peak_bytes(self.worker.tree)
        limit_gb = self._bench.limits.memory_gb
        if peak_bytes > limit_gb * 1e9:
            limit = f"The limit is {limit_gb:g} GB, on the card as on the host."
            raise self.engine.blame(RunError(Code.MEMORY_LIMIT, limit))
        return peak_bytes


@contextmanager
def start_worker(
    bench: Bench,
    engine: Engine,
    read_only: Sequence[Path],
    outputs: Sequence[Path] = (),
) -> Iterator["Worker"]:
    """Start a worker with the engine's code on its path, none of which has run yet."""
    if engine.server:
        with start_server_worker(bench, engine) as worker:
            bench.kernels.give(engine, _kernel_folders(bench, worker), _most_kernel_bytes(bench))
            yield worker
        return
    name = "baseline" if engine.side == "baseline" and not engine.is_rival else "submission"
    launcher = bench.launcher.with_packages(engine.packages)
    for folder in engine.option_folders:
        read_only = [*read_only, *weight_mounts(folder)]
    starting = launcher.submission(bench.limits, engine.code, read_only, outputs, name, bench.role)
    with starting as worker:
        try:
            worker.call(
                "start",
                type(None),
                max(bench.limits.load_seconds, _LEAST_START_SECONDS),
                device=bench.launcher.settings.device,
                code=str(engine.code),
                scratch=str(worker.scratch),
                memory_bytes=int(bench.limits.memory_gb * 1e9),
                max_tokens=bench.max_tokens,
                chunk_tokens=bench.chunk_tokens,
                float32=engine.float32,
                on_gpu=bench.on_gpu,
                trust_remote_code=bench.trust_remote_code,
                widens_weights=bench.widens_weights,
            )
        except RunError as error:
            raise error.blamed_on(Code.ENVIRONMENT_BROKEN) from None
        bench.kernels.give(engine, _kernel_folders(bench, worker), _most_kernel_bytes(bench))
        quoted = ""
        try:
            yield worker
        except RunError as error:
            quoted = error.detail
            raise
        finally:
            if bench.shows_output and engine.side == "candidate":
                _show_output(bench, worker, quoted)


@contextmanager
def threads_for(workers: Sequence["Worker"]) -> Iterator[ThreadPoolExecutor]:
    """Give a thread for each. An error or a signal ends the workers, or the threads would wait."""
    with ThreadPoolExecutor(max(len(workers), 1)) as pool:
        try:
            yield pool
        except BaseException:
            for worker in workers:
                worker.tree.abort()
            raise


def keep_kernels(bench: Bench, engine: Engine, worker: "Worker", mark: str = "") -> None:
    """Keep what a worker has compiled. It must be at rest, and have seen only public data."""
    folders = _kernel_folders(bench, worker)
    if mark:
        leave_mark(folders, mark)
    bench.kernels.keep(engine, folders, _most_kernel_bytes(bench))


def _kernel_folders(bench: Bench, worker: "Worker") -> dict[str, Path]:
    return bench.launcher.sandbox.kernel_folders(worker.scratch)


def _most_kernel_bytes(bench: Bench) -> float:
    return min(bench.limits.scratch_gb / 2, _MOST_KERNEL_GB) * 1e9


def _show_output(bench: Bench, worker: "Worker", quoted: str) -> None:
    """Show what it printed, unless an error has quoted all of that."""
    with suppress(RunError):  # too much output is reported where it is found
        worker.tree.exit_code(seconds=0)
    printed = worker.with_short_paths(worker.tree.output.decode(errors="replace").rstrip())
    if printed and f"It printed:\n{printed.lstrip()}\n" not in quoted:
        bench.progress.quote("The submission printed:", printed)


@contextmanager
def start_runtime(bench: Bench, engine: Engine) -> Iterator[LoadedRuntime]:
    """Start a worker for the engine, which is still to be loaded."""
    with start_worker(bench, engine, weight_mounts(engine.weights)) as worker:
        yield LoadedRuntime(worker, engine, bench)


@contextmanager
def load_runtime(bench: Bench, engine: Engine) -> Iterator[LoadedRuntime]:
    """Start a worker, and load the engine in it."""
    with start_runtime(bench, engine) as runtime:
        runtime.load()
        bench.progress.advance(LOAD_WORK)
        yield runtime
