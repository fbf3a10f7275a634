"""The reference: an engine that computes in float32, and whose output counts as correct."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from msgspec import structs

from mlx_referee.errors import UsageError
from mlx_referee.formats.settings import Limits
from mlx_referee.measure.accuracy import FloatType
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.clock import RunTime
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.runtime import LoadedRuntime, load_runtime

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
    roomy = replace(
        bench,
        limits=with_room_for_float32(bench.limits),
        cold_files=False,
        run_time=RunTime(),
        kernels=bench.kernels.between_runs_only(),
    )
    with load_runtime(roomy, reference) as runtime:
        refuse_unless_float32(runtime.ask("float_type", _FLOAT_TYPE))
        runtime.keep_kernels()  # now, while it has seen no data at all
        yield runtime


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
