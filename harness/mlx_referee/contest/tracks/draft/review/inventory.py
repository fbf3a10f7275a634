"""Every file of a submission and its trajectory: what it is, and what the scan found in it."""

import hashlib
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from time import monotonic

from mlx_referee.contest.tracks.draft.review.scan.held_out import HeldOut, Overlap, Tally
from mlx_referee.contest.tracks.draft.review.scan.stream import (
    BLOCK,
    Allowance,
    OverLimitError,
    Search,
    Stream,
)
from mlx_referee.contest.tracks.review.files import File, kind_of
from mlx_referee.formats.challenge import ReviewRules
from mlx_referee.formats.review import FindingCode
from mlx_referee.formats.types import Part
from mlx_referee.progress import Progress
from mlx_referee.storage import trees

_SHORTEST_NOISE = 256


class Inventory(Part, frozen=True, kw_only=True):
    """The overlaps are of all the files together, so that splitting data up hides nothing."""

    files: tuple[File, ...]
    bundled: Overlap
    trajectory: Overlap


def take_inventory(
    paths: Mapping[str, Path], held_out: HeldOut, rules: ReviewRules, progress: Progress
) -> Inventory:
    progress.stage("Scanning every file", sum(path.stat().st_size for path in paths.values()))
    allowance = Allowance(rules.unpacked_mb * 1e6, monotonic() + rules.scan_seconds)
    files, bundled, trajectory = [], Tally(held_out), Tally(held_out)
    for name, path in paths.items():
        search = Search(Tally(held_out), allowance)
        files.append(file := _inspect(name, path, search, progress))
        if file.bundled:
            bundled.add(search.tally)
        if file.in_trajectory:
            trajectory.add(search.tally)
    return Inventory(files=tuple(files), bundled=bundled.overlap(), trajectory=trajectory.overlap())


def _inspect(name: str, path: Path, search: Search, progress: Progress) -> File:
    digest, stream, finished = hashlib.sha256(), Stream(search), False
    with path.open("rb") as source:
        head = source.read(1 << 16)
        source.seek(0)
        with suppress(OverLimitError):
            while block := source.read(BLOCK):
                digest.update(block)
                progress.advance(len(block))
                stream.feed(block)
            stream.close()
            finished = True
    kind = kind_of(head)
    if not finished:
        search.obstacles.add(FindingCode.OVER_LIMIT)
    elif kind == "binary" and not search.obstacles and not search.unpacked_bytes and _noise(head):
        search.obstacles.add(FindingCode.ENCRYPTED)
    return File(
        name=name,
        size=path.stat().st_size,
        sha256=digest.hexdigest() if finished else trees.file_sha256(path),
        kind=kind,
        windows=search.tally.windows,
        obstacles=tuple(sorted(search.obstacles)),
    )


def _noise(head: bytes) -> bool:
    """Spot ciphertext, hashes and unknown compression: unlike weights, they do not shrink."""
    return len(head) >= _SHORTEST_NOISE and len(zlib.compress(head, 1)) >= len(head)
