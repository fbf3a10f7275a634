"""What the user asked of a command."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mlx_referee.contest.commands.workflows import Hosting
from mlx_referee.formats.review import MaintainerVerdict

Verdicts = dict[str, MaintainerVerdict]


@dataclass(frozen=True)
class CalibrateOptions:
    """`precision` is the 95% half-width that the organiser wants, as a share."""

    sessions: int
    precision: float
    plot: Path
    write: bool
    shards: int = 1
    resize: bool = False
    submission: Path | None = None
    """Timed in place of the baseline's twin. A drafter's luck is noise that the twin lacks."""


@dataclass(frozen=True)
class ReviewOptions:
    trajectory: Path | None = None
    out: Path | None = None
    notes: Path | None = None
    verdicts: Verdicts = field(default_factory=dict)


@dataclass(frozen=True)
class InitOptions:
    """`repository` is the root that gets the workflows, if that is not `target` itself."""

    target: Path
    hosting: Hosting
    example: str = "dense"
    model: str | None = None
    revision: str | None = None
    defer: bool = False
    repository: Path | None = None
    device: str | None = None
    prompt_tokens: int | None = None
    decode_tokens: int | None = None

    @property
    def records(self) -> bool:
        """Whether the example's golden no longer fits."""
        return bool(self.model or self.prompt_tokens or self.decode_tokens)


@dataclass(frozen=True)
class RecordOptions:
    texts: Sequence[Path] = ()
    upgrade: Path | None = None
    questions: Path | None = None
    out: Path | None = None
    cases: int | None = None
    seed: int | None = None
    encoding: str | None = None
    answers_from: int | None = None
    """Both apply to the files that `texts` and `questions` name, never to the challenge's own."""
