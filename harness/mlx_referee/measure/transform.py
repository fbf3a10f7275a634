"""Runs an engine's transform.py in the sandbox, and checks what it wrote."""

from collections.abc import Sequence
from dataclasses import replace

from mlx_referee.errors import Code, RunError
from mlx_referee.isolation.toolchains import Toolchain, build_tools
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.engine import Engine, blaming
from mlx_referee.measure.runtime import start_worker
from mlx_referee.storage.trees import TreeError
from mlx_referee.storage.weights import Output, describe_output


def transform_weights(bench: Bench, engine: Engine, toolchains: Sequence[Toolchain] = ()) -> Output:
    """Fill `engine.weights`, which must be an empty folder, from the model's files."""
    limits = bench.limits
    with blaming(engine), build_tools(toolchains) as tools:
        building = replace(bench, launcher=replace(bench.launcher, build_tools=tools))
        with start_worker(building, engine, bench.model_mounts, [engine.weights]) as worker:
            worker.call(
                "transform",
                type(None),
                limits.transform_seconds,
                reference=str(bench.model_folder),
                out=str(engine.weights),
            )
            worker.tree.enforce()
        # The worker is dead by now, so nothing can change behind this check. A link is followed
        # into the sandbox, so it must lead only to the model.
        try:
            return describe_output(engine.weights, bench.model_folder, limits.weights_gb * 1e9)
        except TreeError as error:
            raise RunError(Code.TRANSFORM_OUTPUT_INVALID, f"It is refused: {error}.") from None
