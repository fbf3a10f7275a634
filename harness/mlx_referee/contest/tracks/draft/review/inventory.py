"""Every file of a submission and its trajectory: what it is, and what the scan found in it."""

import hashlib
import zlib
from collections.abc import Mapping
from pathlib import Path
from time import monotonic

from mlx_referee.contest.tracks.draft.review.scan.held_out import HeldOut, Overlap, Tally
from mlx_referee.contest.tracks.draft.review.scan.stream import (
    BLOCK,
    FileScan,
    OverLimitError,
    ScanBudget,
    Stream,
)
from mlx_referee.contest.tracks.review.files import File, kind_of
from mlx_referee.formats.challenge import ReviewRules
from mlx_referee.formats.review import FindingCode
from mlx_referee.formats.types import Part
from mlx_referee.progress import Progress
from mlx_referee.storage import trees

_HEAD_BYTES = 1 << 16
_SHORTEST_RANDOM_BYTES = 256


class Inventory(Part, frozen=True, kw_only=True):
    """The overlaps are of all the files together, so that splitting data up hides nothing."""

    files: tuple[File, ...]
    bundled: Overlap
    trajectory: Overlap


def take_inventory(
    paths: Mapping[str, Path], held_out: HeldOut, rules: ReviewRules, progress: Progress
) -> Inventory:
    total_bytes = sum(path.stat().st_size for path in paths.values())
    progress.stage("Scanning every file", total_bytes)
    budget = ScanBudget(
        unpacked_bytes=rules.unpacked_mb * 1e6, deadline=monotonic() + rules.scan_seconds
    )
    files = []
    bundled = Tally(held_out)
    trajectory = Tally(held_out)
    for name, path in paths.items():
        scan = FileScan(Tally(held_out), budget)
        file = _inspect(name, path, scan, progress)
        files.append(file)
        if file.bundled:
            bundled.add(scan.tally)
        if file.in_trajectory:
            trajectory.add(scan.tally)
    return Inventory(files=tuple(files), bundled=bundled.overlap(), trajectory=trajectory.overlap())


def _inspect(name: str, path: Path, scan: FileScan, progress: Progress) -> File:
    with path.open("rb") as source:
        head = source.read(_HEAD_BYTES)
    kind = kind_of(head)
    try:
        sha256 = _scan_and_hash(path, scan, progress)
    except OverLimitError:
        scan.obstacles.add(FindingCode.OVER_LIMIT)
        sha256 = trees.file_sha256(path)
    is_unexplained = kind == "binary" and not scan.obstacles and not scan.unpacked_bytes
    if is_unexplained and _looks_random(head):
        scan.obstacles.add(FindingCode.ENCRYPTED)
    return File(
        name=name,
        size=path.stat().st_size,
        sha256=sha256,
        kind=kind,
        windows=scan.tally.windows,
        obstacles=tuple(sorted(scan.obstacles)),
    )


def _scan_and_hash(path: Path, scan: FileScan, progress: Progress) -> str:
    """Scan a file, and return its SHA-256 from the same pass."""
    digest = hashlib.sha256()
    stream = Stream(scan)
    with path.open("rb") as source:
        while block := source.read(BLOCK):
            digest.update(block)
            progress.advance(len(block))
            stream.feed(block)
    stream.close()
    return digest.hexdigest()


def _looks_random(head: bytes) -> bool:
    """Spot ciphertext, hashes and unknown compression: unlike weights, they do not shrink."""
    if len(head) < _SHORTEST_RANDOM_BYTES:
        return False
    return len(zlib.compress(head, level=1)) >= len(head)
