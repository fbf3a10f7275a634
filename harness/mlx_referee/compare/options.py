"""What the user asked of a comparison."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mlx_referee.compare.plan import Work


@dataclass(frozen=True)
class CompareOptions:
    base: str
    head: str
    models: Sequence[str]
    repo: Path
    engine: str
    head_engine: str | None
    work: Work
    texts: Sequence[Path]
    max_slowdown: float
    device: Literal["auto", "cpu", "gpu"]
    bisect: bool
    confirms: bool
    """Whether to time more sessions for a HEAD that looks too slow."""
    encoding: str | None = None
