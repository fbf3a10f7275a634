"""The reference: an engine that computes in float32, and whose output counts as correct."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from msgspec import structs

from mlx_referee.errors import RunError, UsageError
from mlx_referee.formats.settings import Limits
from mlx_referee.measure.accuracy import FloatType
from mlx_referee.measure.bench import LOAD_WORK, Bench
from mlx_referee.measure.clock import RunTime
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.runtime import LoadedRuntime, start_runtime, threads_for

FLOAT32_ROOM = 4
"""The reference may take this many times a side's memory and time."""

_FLOAT_TYPE: Any = FloatType
_NOT_FLOAT32 = """The reference computed in {found} when it was asked for float32.
In its runtime.py (in a contest, baseline/runtime.py), add this to load(), once it has the model:

    if context.float32:
        model.set_dtype(mx.float32)

Converting only the logits is not enough."""


def as_reference(engine: Engine) -> Engine:
    """Make a reference of any trusted code and weights. Its failures are no candidate's."""
    return replace(engine, side="baseline", is_rival=False, float32=True)


@contextmanager
def load_reference(bench: Bench, reference: Engine) -> Iterator[LoadedRuntime]:
    """Load it with room for float32. Raises UsageError if it computes in a narrower type."""
    with _start_reference(bench, reference) as runtime:
        _load_in_float32(runtime)
        bench.progress.advance(LOAD_WORK)
        yield runtime


class ReferenceWorker:
    """Supplies a loaded reference: the one that is standing by, or else a fresh one."""

    def __init__(self, bench: Bench, reference: Engine) -> None:
        self._bench = bench
        self._reference = reference
        self._standing: Future[LoadedRuntime] | None = None

    @contextmanager
    def standing_by(self) -> Iterator[None]:
        """Load one in the background, and keep it until the block ends. It must fit beside all.

        It is never timed, so it may load on any core. Wait for `loaded` before timing anything.
        """
        unpinned = self._bench.on_all_cores()
        with _start_reference(unpinned, self._reference) as runtime, ThreadPoolExecutor(1) as pool:
            try:
                self._standing = pool.submit(_load_or_end, runtime)
                yield
            finally:
                self._standing = None
                runtime.worker.tree.abort()  # or the thread would wait for a load that none needs

    @contextmanager
    def loaded(self) -> Iterator[LoadedRuntime]:
        # A failure in the background counts for nothing: a candidate could have starved it.
        if self._standing is None or isinstance(self._standing.exception(), RunError):
            with load_reference(self._bench, self._reference) as runtime:
                yield runtime
        else:
            self._bench.progress.advance(LOAD_WORK)
            yield self._standing.result()

    @contextmanager
    def several_loaded(self, count: int) -> Iterator[list[LoadedRuntime]]:
        """Add fresh ones to that of `loaded`, but for any that fail. Time nothing meanwhile."""
        unpinned = self._bench.on_all_cores()
        with ExitStack() as stack:
            first = stack.enter_context(self.loaded())
            others = [
                stack.enter_context(_start_reference(unpinned, self._reference))
                for _ in range(count - 1)
            ]
            with threads_for([runtime.worker for runtime in others]) as pool:
                loads = [pool.submit(_load_or_end, runtime) for runtime in others]
                wait(loads)
            loaded = [each.result() for each in loads if not isinstance(each.exception(), RunError)]
            yield [first, *loaded]


def _start_reference(bench: Bench, reference: Engine) -> AbstractContextManager[LoadedRuntime]:
    roomy = replace(
        bench,
        limits=with_room_for_float32(bench.limits),
        cold_files=False,
        run_time=RunTime(),
        kernels=bench.kernels.between_runs_only(),
    )
    return start_runtime(roomy, reference)


def _load_in_float32(runtime: LoadedRuntime) -> None:
    runtime.load()
    refuse_unless_float32(runtime.ask("float_type", _FLOAT_TYPE))
    runtime.keep_kernels()  # now, while it has seen no data at all


def _load_or_end(runtime: LoadedRuntime) -> LoadedRuntime:
    try:
        _load_in_float32(runtime)
    except RunError:  # it may still be at work, and would then disturb a timing
        runtime.worker.tree.abort()
        raise
    return runtime


def refuse_unless_float32(found: str) -> None:
    if found != "float32":
        raise UsageError(_NOT_FLOAT32.format(found=found))


def with_room_for_float32(limits: Limits) -> Limits:
    return structs.replace(
        limits,
        memory_gb=FLOAT32_ROOM * limits.memory_gb,
        load_seconds=FLOAT32_ROOM * limits.load_seconds,
        request_seconds=FLOAT32_ROOM * limits.request_seconds,
        run_seconds=FLOAT32_ROOM * limits.run_seconds,
    )
