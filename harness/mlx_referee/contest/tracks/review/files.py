"""The files under review: their names, their kinds, and what is observed about them."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mlx_referee.formats.review import FindingCode
from mlx_referee.formats.types import Part
from mlx_referee.storage import trees

FileKind = Literal["text", "safetensors", "numpy", "gguf", "archive", "program", "binary"]
MAX_OBSERVATIONS_OF_A_CODE = 20

_SIGNATURES: dict[FileKind, bytes] = {
    "safetensors": rb'....\0{4}\{\s*["}]',
    "numpy": rb"\x93NUMPY",
    "gguf": rb"GGUF[\x01-\x09]\0",
    "archive": rb"PK\x03\x04|\x1f\x8b\x08|BZh[1-9]1AY|\xfd7zXZ\0|.{257}ustar",
    "program": rb"\x7fELF|\xcf\xfa\xed\xfe|\xca\xfe\xba\xbe|\0asm|.[\x0d\x0e]\r\n[\0-\x03]\0{3}",
}
_CHECKPOINT_SUFFIXES = (".npz", ".pt", ".pth", ".ckpt", ".onnx")


class File(Part, frozen=True, kw_only=True):
    """`windows` counts the held-out windows in it. `obstacles` say what was not inspected."""

    name: str
    size: int
    sha256: str
    kind: FileKind
    windows: int = 0
    obstacles: tuple[FindingCode, ...] = ()

    @property
    def bundled(self) -> bool:
        """Say whether it is part of the submission, so that the submission's code can read it."""
        return is_in_submission(self.name)

    @property
    def in_trajectory(self) -> bool:
        return is_in_trajectory(self.name)

    @property
    def is_checkpoint(self) -> bool:
        return self.kind in ("safetensors", "gguf") or self.name.endswith(_CHECKPOINT_SUFFIXES)


@dataclass(frozen=True)
class Observation:
    """A piece of evidence, before the name of its file is made fit for the public."""

    sign: FindingCode
    file: str | None = None
    line: int | None = None
    value: float | None = None


def name_files(
    submission: Path, trajectory: Path | None = None, baseline: Path | None = None
) -> dict[str, Path]:
    """Map the review's names, which are sorted and always ASCII, to the real paths."""
    roots = {"submission": submission, "trajectory": trajectory, "baseline": baseline}
    paths = {}
    for prefix, root in roots.items():
        if root is None:
            continue
        for name in trees.list_files(root, math.inf):
            escaped = name.encode("unicode_escape").decode()
            paths[f"{prefix}/{escaped}"] = root / name
    return paths


def is_in_submission(name: str) -> bool:
    return name.startswith("submission/")


def is_in_trajectory(name: str) -> bool:
    """A trajectory is either a folder of the submission, or is given apart from it."""
    return name.startswith(("submission/trajectory/", "trajectory/"))


def name_on_side(side: Literal["baseline", "submission"], name: str) -> str:
    """Return the name that a file has, or would have, in the baseline or in the submission."""
    _, _, relative = name.partition("/")
    return f"{side}/{relative}"


def kind_of(head: bytes) -> FileKind:
    """Classify a file by its content, since a name proves nothing."""
    for kind, signature in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return kind
    text = head.decode(errors="replace")
    undecodable = text.count("\ufffd")
    if "\0" in text or undecodable > 1 + len(text) / 50:
        return "binary"
    return "text"
