"""Starts a side for a grade, and has it load its model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from mlx_referee.completions import EngineTraits
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.drivers.completions.client import CompletionsClient
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.reference import refuse_unless_float32, with_room_for_float32
from mlx_referee.measure.runtime import start_worker
from mlx_referee.storage.weights import weight_mounts

if TYPE_CHECKING:
    from mlx_referee.isolation.client import Worker

GRADED_MODEL = "graded"


def grading_bench(timed: Bench, workers: int = 1) -> Bench:
    bench = timed.on_all_cores().quiet()
    launcher = bench.launcher.with_threads(max(bench.launcher.threads // workers, 1))
    limits = with_room_for_float32(bench.limits)
    return replace(bench, limits=limits, launcher=launcher, role="completions")


@contextmanager
def start_graded(
    engine: Engine, bench: Bench, read_only: Sequence[Path] = (), outputs: Sequence[Path] = ()
) -> Iterator["Worker"]:
    mounts = [*weight_mounts(engine.weights), *read_only]
    with start_worker(bench, replace(engine, float32=True), mounts, outputs) as worker:
        yield worker


def load_graded(client: CompletionsClient, engine: Engine, bench: Bench) -> EngineTraits:
    """A server computes as it would for a user, and any other side in float32."""
    traits = client.open(GRADED_MODEL, engine.weights, float32=True, options=engine.options)
    if engine.side == "baseline" and traits.float_type:
        refuse_unless_float32(traits.float_type)
    client.ask("fuse_kernels", type(None), fuses=False)  # compiling would cost what it saves
    if not (bench.on_gpu or engine.server) and bench.widens_weights:
        client.ask("dequantise", type(None), name=GRADED_MODEL)
    return traits
