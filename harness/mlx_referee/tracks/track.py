"""The seam between the pipeline and a track."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from mlx_referee.errors import Code, RunError
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.conversations import DraftGolden
from mlx_referee.formats.golden import Golden
from mlx_referee.formats.identity import Digests, Machine, Shard
from mlx_referee.formats.private import Bundle, DraftBundle, Sources
from mlx_referee.formats.questions import Question, QuestionSet
from mlx_referee.formats.records import Records
from mlx_referee.formats.score import (
    Change,
    DraftMetrics,
    Estimates,
    Gates,
    Row,
    Score,
    SpeedMetrics,
)
from mlx_referee.formats.types import Document, Mode, Side
from mlx_referee.progress import Progress
from mlx_referee.stats import PairedEstimate

if TYPE_CHECKING:  # scoring, and so validating, has no need to load the sandboxes
    from mlx_referee.isolation.launcher import Launcher

G = TypeVar("G", Golden, DraftGolden)
B = TypeVar("B", Bundle, DraftBundle)
AnyGolden = Golden | DraftGolden
AnyBundle = Bundle | DraftBundle
BASELINE_FILES = ("runtime.py", "transform.py")


@dataclass(frozen=True)
class Contender:
    side: Side
    code: Path
    weights: Path


@contextmanager
def blaming(contender: Contender) -> Iterator[None]:
    """What would fail a candidate makes the run incomplete when the baseline does it."""
    try:
        yield
    except RunError as error:
        if contender.side == "baseline":
            raise error.blamed_on(Code.BASELINE_FAILED) from None
        raise


@dataclass(frozen=True)
class Arena:
    """A prepared challenge: its rules, its model and its baseline, on this machine."""

    challenge: Challenge
    launcher: "Launcher"
    machine: Machine
    reference: Path
    model_sha256: str
    baseline: Contender
    progress: Progress
    spent: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """Seconds that workers have taken so far, by the folder of their code."""

    @property
    def reference_mounts(self) -> list[Path]:
        """The reference folder holds only links, so a model's neighbours stay out of sight."""
        return [self.reference, *(link.resolve() for link in self.reference.iterdir())]


@dataclass(frozen=True)
class Entry(Generic[G]):
    """A candidate, and what it is judged on."""

    candidate: Contender
    rival: Contender | None
    """Another submission, which is timed in the baseline's place."""
    mode: Mode
    shard: Shard | None
    digests: Digests
    public: G
    pool: G | None
    """The hidden cases. With these, the questions are hidden too."""
    questions: QuestionSet | None


@dataclass(frozen=True)
class GoldenOrder:
    """What to record: up to `cases` full cases, from texts that give at least `min_prompts`."""

    texts: Mapping[str, str]
    cases: int
    min_prompts: int
    seed: int = 0


class Writer(Protocol):
    def __call__(self, *documents: Document) -> None: ...


@dataclass(frozen=True)
class Assessment:
    """A track's reading of the records. With a `shortfall`, its `value` is no score."""

    metrics: SpeedMetrics | DraftMetrics
    gates: Gates
    estimates: Estimates | None = None
    value: float | None = None
    ci95: tuple[float, float] | None = None
    change: Change | None = None
    shortfall: Code | None = None
    implausible: bool = False
    over_rival: PairedEstimate | None = None


class Track(Protocol[G, B]):
    required_files: tuple[str, ...]
    transforms: bool
    """Whether a run transforms the checkpoint for each side."""
    reviewed: bool
    """Whether an official score is held until `referee review` has passed it."""
    public_texts: str
    """What the public golden is made from, within the challenge's folder."""
    bundle_kind: type[B]

    def read_texts(self, paths: Sequence[Path]) -> Mapping[str, str]:
        """The organiser's material, by name."""

    def read_golden(self, path: Path) -> G: ...

    def make_golden(self, arena: Arena, order: GoldenOrder) -> G:
        """Record the baseline on the organiser's texts."""

    def bundle_order(
        self, challenge: Challenge, sources: Sources, cases: int | None
    ) -> GoldenOrder:
        """What to record of hidden ones. It needs no model, so a mistake shows at once."""

    def make_bundle(self, arena: Arena, order: GoldenOrder, asked: Sequence[Question]) -> B:
        """Record that, and calibrate the hidden questions."""

    def golden_faults(self, challenge: Challenge, golden: G) -> list[str]:
        """Why this golden cannot serve this challenge."""

    def bundle_faults(self, challenge: Challenge, bundle: B, public: G) -> list[str]:
        """The same for a hidden bundle, without quoting it."""

    def describe(self, golden: G) -> str:
        """How much it holds, in words."""

    def measure(self, arena: Arena, entry: Entry[G], write: Writer) -> None:
        """Run the gates and the measurement, and `write` their records. Fails by RunError."""

    def coverage_faults(self, records: Records, public: G, bundle: B | None) -> list[str]:
        """Where the records cover less than these trusted files call for."""

    def score(self, challenge: Challenge, records: Records) -> Assessment:
        """Pure: the same records always give the same assessment."""

    def summarise(self, score: Score) -> list[Row]:
        """The figures, gates and floors, in words."""
