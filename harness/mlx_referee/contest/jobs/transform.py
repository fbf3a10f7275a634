"""The transform job: each side turns the reference checkpoint into its own layout, sandboxed."""

import logging
import os
from contextlib import suppress
from pathlib import Path

import msgspec

from mlx_referee.contest.decide import failure_of
from mlx_referee.contest.jobs.context import reopen_context
from mlx_referee.contest.jobs.folder import RunFolder
from mlx_referee.contest.jobs.options import RunOptions
from mlx_referee.contest.tracks import track_of
from mlx_referee.contest.tracks.track import RunContext
from mlx_referee.errors import Code, RunError
from mlx_referee.formats.records import TransformRecord, Weights
from mlx_referee.measure.engine import Engine, blaming
from mlx_referee.measure.runtime import start_worker
from mlx_referee.progress import Progress
from mlx_referee.storage import trees
from mlx_referee.storage.bundled import harness_digest
from mlx_referee.storage.cache import (
    area_lock,
    cache_area,
    keep_newest,
    machine_lock,
    temporary_folder,
)

CACHED_TRANSFORMS = 4
_log = logging.getLogger(__name__)


def run(options: RunOptions, folder: RunFolder, progress: Progress) -> None:
    context, digests = reopen_context(folder, progress)
    if not track_of(context.challenge).traits.timed:
        folder.write(TransformRecord())
        return
    with machine_lock(progress):  # a transform must not run beside another run's timing
        baseline = transform_side(context, context.baseline)
        if digests.rival is not None:
            transform_side(context, folder.rival)
        # From here on the run is an attempt, even if the referee is killed.
        unfinished = failure_of(Code.UNFINISHED, "transform")
        folder.checkpoint(TransformRecord(baseline=baseline, failure=unfinished))
        candidate = transform_side(context, folder.engine("candidate"))
    folder.write(TransformRecord(baseline=baseline, candidate=candidate))


def transform_side(context: RunContext, engine: Engine) -> Weights:
    context.progress.stage(f"Transforming the weights for the {engine.side}")
    challenge = context.challenge
    # Everything that the transform can see. The side is in it so that two sides never share files.
    code = trees.folder_digest(engine.code)
    inputs = [engine.side, code, context.model_sha256, harness_digest()]
    settings = [context.machine, challenge.worker, challenge.limits, challenge.workload]
    key = trees.digest_of([inputs, msgspec.to_builtins(settings), challenge.max_tokens])
    entry = cache_area("transforms") / key

    trees.remove_tree(engine.weights)
    if cached := _from_cache(context, entry, engine.weights):
        _log.debug("The %s's weights are from the cache, at %s.", engine.side, entry)
        return cached
    engine.weights.mkdir()
    with blaming(engine):
        _transform(context, engine)
        try:  # the worker is dead by now, so nothing can change behind this check
            names = _listing(context, engine.weights, hard_links=False)
        except trees.TreeError as error:
            raise RunError(Code.TRANSFORM_OUTPUT_INVALID, f"It is refused: {error}.") from None
    weights = _describe(engine.weights, names, cached=False)
    with temporary_folder() as staging, area_lock("transforms"):
        _link_tree(engine.weights, names, staging / key / weights.sha256)
        trees.remove_tree(entry)
        (staging / key).rename(entry)
        keep_newest("transforms", CACHED_TRANSFORMS)
    return weights


def _transform(context: RunContext, engine: Engine) -> None:
    challenge, out = context.challenge, engine.weights
    with start_worker(context, engine.code, context.reference_mounts, [out]) as worker:
        seconds = challenge.limits.transform_seconds
        worker.call(
            "transform", type(None), seconds, reference=str(context.reference), out=str(out)
        )
        worker.tree.enforce()


def _from_cache(context: RunContext, entry: Path, target: Path) -> Weights | None:
    """Link a cached transform into `target`, if its files still have the digest in its name."""
    with area_lock("transforms"), suppress(OSError, ValueError, trees.TreeError):
        (stored,) = entry.iterdir()
        names = _listing(context, stored, hard_links=True)
        _link_tree(stored, names, target)
        if (weights := _describe(target, names, cached=True)).sha256 == stored.name:
            os.utime(entry)
            return weights
    trees.remove_tree(target)
    return None


def _listing(context: RunContext, folder: Path, hard_links: bool) -> list[str]:
    if folder.is_symlink() or not folder.is_dir():
        raise trees.TreeError("the folder itself was replaced")
    return trees.list_files(
        folder, context.challenge.limits.weights_gb * 1e9, hard_links=hard_links
    )


def _describe(folder: Path, names: list[str], cached: bool) -> Weights:
    size = sum((folder / name).stat().st_size for name in names)
    return Weights(sha256=trees.tree_digest(folder, names), bytes=size, cached=cached)


def _link_tree(source: Path, names: list[str], target: Path) -> None:
    target.mkdir(parents=True)
    for name in names:
        trees.link_or_copy(source / name, target / name)
