"""What the user asked of a run."""

import os
from dataclasses import dataclass
from pathlib import Path

from mlx_referee.errors import UsageError
from mlx_referee.formats.types import Mode

SEMANTIC_REQUIRED = "MLXFAST_SEMANTIC_GPQA_REQUIRED"


@dataclass(frozen=True)
class RunOptions:
    challenge: Path
    submission: Path | None = None
    ref: str | None = None
    pull_request: int | None = None
    private: str | None = None
    out: Path | None = None
    work: Path | None = None
    quick: bool = False
    shard: tuple[int, int] | None = None
    against: str | None = None
    runner: str = ""

    @property
    def mode(self) -> Mode:
        return "quick" if self.quick else "preview" if self.private is None else "official"


def semantic_gate_demanded() -> bool:
    value = os.environ.get(SEMANTIC_REQUIRED, "").strip().lower()
    if value not in ("", "0", "false", "no", "1", "true", "yes"):
        raise UsageError(f"{SEMANTIC_REQUIRED} must be 1 or 0.")
    return value in ("1", "true", "yes")
