"""What the user asked of a run."""

from dataclasses import dataclass
from pathlib import Path

from mlx_referee.formats.types import Mode


@dataclass(frozen=True)
class Options:
    challenge: Path
    submission: Path | None = None
    out: Path | None = None
    work: Path | None = None
    quick: bool = False

    @property
    def mode(self) -> Mode:
        return "quick" if self.quick else "preview"

    @property
    def submission_folder(self) -> Path:
        return self.submission or self.challenge / "submission"
