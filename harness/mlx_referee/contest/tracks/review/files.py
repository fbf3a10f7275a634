"""The files under review: their names, their kinds, and what is observed about them."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mlx_referee.formats.review import FindingCode
from mlx_referee.formats.types import Part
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
        """Say whether the server can read it."""
        return self.name.startswith("submission/")

    @property
    def in_trajectory(self) -> bool:
        return self.name.startswith(IN_TRAJECTORY)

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
    return {
        f"{prefix}/{name.encode('unicode_escape').decode()}": root / name
        for prefix, root in roots.items()
        if root is not None
        for name in trees.list_files(root, math.inf)
    }


def kind_of(head: bytes) -> Kind:
    """Classify a file by its content, since a name proves nothing."""
    for kind, signature in _KINDS.items():
        if re.match(signature, head, re.DOTALL):
            return kind
    text = head.decode(errors="replace")
    return "binary" if "\0" in text or text.count("\ufffd") > 1 + len(text) / 50 else "text"
