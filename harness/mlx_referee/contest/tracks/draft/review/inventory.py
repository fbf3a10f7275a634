"""Every file of a submission and its trajectory: what it is, and what the scan found in it."""

import hashlib
import math
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Literal

from mlx_referee.contest.tracks.draft.review.scan.held_out import HeldOut, Overlap, Tally
from mlx_referee.contest.tracks.draft.review.scan.stream import (
    BLOCK,
    Allowance,
    OverLimitError,
    Search,
    Stream,
)
from mlx_referee.formats.challenge import ReviewRules
from mlx_referee.formats.review import FindingCode
from mlx_referee.formats.types import Part
from mlx_referee.progress import Progress
from mlx_referee.storage import trees

Kind = Literal["text", "safetensors", "numpy", "gguf", "archive", "program", "binary"]
IN_TRAJECTORY = ("submission/trajectory/", "trajectory/")
_KINDS: dict[Kind, bytes] = {
    "safetensors": rb'....\0{4}\{\s*["}]',
    "numpy": rb"\x93NUMPY",
    "gguf": rb"GGUF[\x01-\x09]\0",
    "archive": rb"PK\x03\x04|\x1f\x8b\x08|BZh[1-9]1AY|\xfd7zXZ\0|.{257}ustar",
    "program": rb"\x7fELF|\xcf\xfa\xed\xfe|\xca\xfe\xba\xbe|\0asm|.[\x0d\x0e]\r\n[\0-\x03]\0{3}",
}
_CHECKPOINT_SUFFIXES = (".npz", ".pt", ".pth", ".ckpt", ".onnx")
_SHORTEST_NOISE = 256


class File(Part, frozen=True, kw_only=True):
    """`windows` counts the held-out windows in it. `obstacles` say what was not inspected."""

    name: str
    size: int
    sha256: str
    kind: Kind
    windows: int = 0
    obstacles: tuple[FindingCode, ...] = ()

    @property
    def bundled(self) -> bool:
        """Whether the server can read it."""
        return self.name.startswith("submission/")

    @property
    def in_trajectory(self) -> bool:
        return self.name.startswith(IN_TRAJECTORY)

    @property
    def is_checkpoint(self) -> bool:
        return self.kind in ("safetensors", "gguf") or self.name.endswith(_CHECKPOINT_SUFFIXES)


class Inventory(Part, frozen=True, kw_only=True):
    """The overlaps are of all the files together, so that splitting data up hides nothing."""

    files: tuple[File, ...]
    bundled: Overlap
    trajectory: Overlap


def name_files(submission: Path, trajectory: Path | None = None) -> dict[str, Path]:
    """Map the review's names, which are sorted and always ASCII, to the real paths."""
    roots = {"submission": submission, "trajectory": trajectory}
    return {
        f"{prefix}/{name.encode('unicode_escape').decode()}": root / name
        for prefix, root in roots.items()
        if root is not None
        for name in trees.list_files(root, math.inf)
    }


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


def kind_of(head: bytes) -> Kind:
    """Classify a file by its content, since a name proves nothing."""
    for kind, signature in _KINDS.items():
        if re.match(signature, head, re.DOTALL):
            return kind
    text = head.decode(errors="replace")
    return "binary" if "\0" in text or text.count("\ufffd") > 1 + len(text) / 50 else "text"


def _noise(head: bytes) -> bool:
    """Spot ciphertext, hashes and unknown compression: unlike weights, they do not shrink."""
    return len(head) >= _SHORTEST_NOISE and len(zlib.compress(head, 1)) >= len(head)
