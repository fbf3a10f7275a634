"""The transform job: each side turns the reference checkpoint into its own layout, sandboxed."""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from mlx_referee.errors import Code, RunError
from mlx_referee.formats.records import TransformRecord, Weights
from mlx_referee.jobs.arena import reopen_arena
from mlx_referee.jobs.folder import RunFolder
from mlx_referee.jobs.options import Options
from mlx_referee.progress import Progress
from mlx_referee.storage import trees
from mlx_referee.storage.bundled import harness_digest
from mlx_referee.storage.cache import area_lock, cache_area, keep_newest, temporary_folder
from mlx_referee.storage.locks import machine_lock
from mlx_referee.tracks import track_of
from mlx_referee.tracks.track import Arena, Contender, blaming
from mlx_referee.verdict import failure_of

CACHED_TRANSFORMS = 4


def run(options: Options, folder: RunFolder, progress: Progress) -> None:
    arena, digests = reopen_arena(folder, progress)
    if not track_of(arena.challenge).transforms:
        folder.write(TransformRecord())
        return
    with machine_lock(progress):  # a transform must not run beside another run's timing
        baseline = transform_side(arena, arena.baseline)
        if digests.rival is not None:
            transform_side(arena, folder.rival)
        # From here on the run is an attempt, even if the referee is killed.
        unfinished = failure_of(Code.UNFINISHED, "transform")
        folder.write(TransformRecord(baseline=baseline, failure=unfinished))
        candidate = transform_side(arena, folder.contender("candidate"))
    folder.write(TransformRecord(baseline=baseline, candidate=candidate))


def transform_side(arena: Arena, contender: Contender) -> Weights:
    arena.progress.stage(f"Transforming the weights for the {contender.side}")
    challenge = arena.challenge
    # Everything that the transform can see. The side is in it so that two sides never share files.
    code = trees.folder_digest(contender.code)
    inputs = [contender.side, code, arena.model_sha256, harness_digest()]
    settings = [arena.machine, challenge.worker, challenge.limits, challenge.workload]
    key = trees.digest_of([inputs, msgspec.to_builtins(settings), challenge.max_tokens])
    entry = cache_area("transforms") / key

    trees.remove_tree(contender.weights)
    if cached := _from_cache(arena, entry, contender.weights):
        return cached
    contender.weights.mkdir()
    with blaming(contender):
        _transform(arena, contender)
        try:  # the worker is dead by now, so nothing can change behind this check
            names = _listing(arena, contender.weights, hard_links=False)
        except trees.TreeError as error:
            raise RunError(Code.TRANSFORM_OUTPUT_INVALID, f"It is refused: {error}.") from None
    weights = _describe(contender.weights, names, cached=False)
    with temporary_folder() as staging, area_lock("transforms"):
        _link_tree(contender.weights, names, staging / key / weights.sha256)
        trees.remove_tree(entry)
        (staging / key).rename(entry)
        keep_newest("transforms", CACHED_TRANSFORMS)
    return weights


def _transform(arena: Arena, contender: Contender) -> None:
    challenge, out = arena.challenge, contender.weights
    with arena.launcher.submission(
        challenge, contender.code, arena.reference_mounts, [out]
    ) as worker:
        seconds = challenge.limits.transform_seconds
        worker.call("transform", type(None), seconds, reference=str(arena.reference), out=str(out))
        worker.tree.enforce()


def _from_cache(arena: Arena, entry: Path, target: Path) -> Weights | None:
    """An entry holds one folder, named by its digest. A damaged one is simply made again."""
    with area_lock("transforms"), suppress(OSError, ValueError, trees.TreeError):
        (stored,) = entry.iterdir()
        names = _listing(arena, stored, hard_links=True)
        _link_tree(stored, names, target)
        if (weights := _describe(target, names, cached=True)).sha256 == stored.name:
            os.utime(entry)
            return weights
    trees.remove_tree(target)
    return None


def _listing(arena: Arena, folder: Path, hard_links: bool) -> list[str]:
    if folder.is_symlink() or not folder.is_dir():
        raise trees.TreeError("the folder itself was replaced")
    return trees.list_files(folder, arena.challenge.limits.weights_gb * 1e9, hard_links=hard_links)


def _describe(folder: Path, names: list[str], cached: bool) -> Weights:
    size = sum((folder / name).stat().st_size for name in names)
    return Weights(sha256=trees.tree_digest(folder, names), bytes=size, cached=cached)


def _link_tree(source: Path, names: list[str], target: Path) -> None:
    target.mkdir(parents=True)
    for name in names:
        trees.link_or_copy(source / name, target / name)
