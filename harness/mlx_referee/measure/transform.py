"""Runs an engine's transform.py in the sandbox, and checks what it wrote."""

from mlx_referee.errors import Code, RunError
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.engine import Engine, blaming
from mlx_referee.measure.runtime import start_worker
from mlx_referee.storage.trees import TreeError
from mlx_referee.storage.weights import Output, describe_output


def transform_weights(bench: Bench, engine: Engine) -> Output:
    """Fill `engine.weights`, which must be an empty folder, from the model's files."""
    limits = bench.limits
    with blaming(engine):
        with start_worker(bench, engine, bench.model_mounts, [engine.weights]) as worker:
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
