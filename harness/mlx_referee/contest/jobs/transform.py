"""The transform job: each side turns the reference checkpoint into its own layout, sandboxed."""

import logging
from dataclasses import replace

import msgspec

from mlx_referee.contest.decide import failure_of
from mlx_referee.contest.jobs.context import reopen_context
from mlx_referee.contest.jobs.folder import RunFolder
from mlx_referee.contest.jobs.options import RunOptions
from mlx_referee.contest.tracks import track_of
from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.errors import Code
from mlx_referee.formats.records import TransformRecord, Weights
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.transform import transform_weights
from mlx_referee.progress import Progress
from mlx_referee.storage import trees, weights
from mlx_referee.storage.bundled import harness_digest
from mlx_referee.storage.cache import machine_lock, make_room

_log = logging.getLogger(__name__)


def run(options: RunOptions, folder: RunFolder, progress: Progress) -> None:
    context, digests = reopen_context(folder, progress)
    if not track_of(context.challenge).transformed_sides:
        folder.write(TransformRecord())
        return
    with machine_lock(progress):  # a transform must not run beside another run's timing
        baseline = transform_side(context, context.baseline)
        if digests.rival is not None:
            transform_side(context, folder.rival)
        # From here on the run is an attempt, even if the referee is killed.
        unfinished = failure_of(Code.UNFINISHED, "transform")
        folder.checkpoint(TransformRecord(baseline=baseline, failure=unfinished))
        shown = replace(context, shows_output=not folder.records().setup.hidden)
        candidate = transform_side(shown, folder.engine("candidate"))
    folder.write(TransformRecord(baseline=baseline, candidate=candidate))


def transform_side(context: RunContext, engine: Engine) -> Weights:
    context.progress.stage(f"Transforming the weights for the {engine.side}")
    challenge = context.challenge
    # Everything that the transform can see. Its output is stored by content, not by this key.
    code = trees.content_digest(engine.code)
    stamps = [each.stamp for each in context.toolchains]
    inputs = [engine.side, code, stamps, context.model_sha256, harness_digest()]
    settings = [context.machine, challenge.worker, challenge.limits, challenge.workload]
    key = trees.digest_of([inputs, msgspec.to_builtins(settings), challenge.max_tokens])

    output = weights.restore(key, engine.weights, context.model_folder)
    if output is not None:
        _log.debug("The %s's weights are from the cache.", engine.side)
        return _describe(output, cached=True)
    trees.remove_tree(engine.weights)
    engine.weights.mkdir()
    _check_room(context, engine)
    output = transform_weights(context, engine, [each.toolchain for each in context.toolchains])
    if weights.names_its_folder(output, engine.weights):  # which no later run will have
        key = trees.digest_of([key, str(engine.weights)])
    is_baseline = engine == context.baseline
    weights.store(key, output, engine.weights, context.model_folder, trusted=is_baseline)
    return _describe(output, cached=False)


def _check_room(context: RunContext, engine: Engine) -> None:
    """Make room for a copy of the model. Lacking it is no error: a transform may only link."""
    size = sum(file.stat().st_size for file in context.model_folder.iterdir())
    free = make_room(engine.weights, size)
    if free < size:
        context.progress.warn(
            f"The disk has {free / 1e9:,.1f} GB free, so a transform that rewrites the model's"
            f" {size / 1e9:,.1f} GB will not fit. Free some space."
        )


def _describe(output: weights.Output, cached: bool) -> Weights:
    size = sum(file.size for file in output.values())
    return Weights(sha256=weights.output_digest(output), bytes=size, cached=cached)
