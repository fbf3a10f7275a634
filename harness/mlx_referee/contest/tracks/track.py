"""The seam between the pipeline and a track."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from mlx_referee.contest.tracks.context import AnyGolden, Entry, G, RunContext
from mlx_referee.errors import Code, RunError
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.private import Bundle, CorpusBundle, DraftBundle
from mlx_referee.formats.questions import QuestionSet
from mlx_referee.formats.records import Records
from mlx_referee.formats.score import AnyMetrics, Estimates, Gates, Noise, Row, Score
from mlx_referee.formats.timings import Change
from mlx_referee.formats.totals import AnyFigures
from mlx_referee.formats.types import Document, Mode
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.sample_size import TimedPart
from mlx_referee.measure.sessions import Session
from mlx_referee.measure.speedups import Scored
from mlx_referee.stats import PairedEstimate

B = TypeVar("B", Bundle, DraftBundle, CorpusBundle)

BASELINE_FILES = ("runtime.py", "transform.py")


@dataclass(frozen=True)
class RecordingPlan:
    """What to record: up to `cases` full cases, from texts that give at least `min_prompts`."""

    texts: Mapping[str, str]
    cases: int
    min_prompts: int
    seed: int = 0
    hidden: bool = False
    public: AnyGolden | None = None
    """The public golden, from which hidden cases must stay apart."""
    gpu_cases: int = 0
    """If more than `cases`, how many to record when that is done on a GPU."""


ScoringRules = Mapping[int, Callable[[Challenge, Records], "Assessment"]]
"""Each version of a track's scoring rule. All are pure, and none changes once it is released."""


class Checkpointer(Protocol):
    def __call__(self, *documents: Document) -> None:
        """Store these records and the score so far, so that a killed run leaves a valid folder."""


@dataclass(frozen=True)
class Assessment:
    """A track's reading of the records. With a `shortfall`, its `value` is no score."""

    metrics: AnyMetrics
    gates: Gates
    estimates: Estimates | None = None
    value: float | None = None
    ci95: tuple[float, float] | None = None
    change: Change | None = None
    shortfall: Code | None = None
    implausible: bool = False
    over_rival: PairedEstimate | None = None
    noise: Noise | None = None
    """For a timed track. It is reported if the shortfall is TOO_NOISY."""
    missed_floors: tuple[str, ...] = ()
    """Their keys in challenge.toml."""


@dataclass(frozen=True, kw_only=True)
class Traits(Generic[G, B]):
    """The facts about a track that other code goes by, so that none asks which track it is."""

    required_files: tuple[str, ...]
    public_texts: str
    """What the public golden is made from, within the challenge's folder."""
    read_texts: Callable[[Sequence[Path], str | None], Mapping[str, str]]
    """Takes the files or folders, and their encoding if the user has named one."""
    read_golden: Callable[[Path], G]
    bundle_kind: type[B]
    timed: bool
    """Whether a submission is a runtime, with a transform, sessions, shards and questions.
    If not, it is a server."""
    recorded: bool = True
    """Whether the baseline's answers are recorded in goldens. If not, there are only texts."""
    reviewed: bool
    """Whether an official score is held until `referee review` has passed it."""
    par: float
    """The score that a season's first record has to beat."""
    unit: str
    lede: str
    """What a score says, up to the model's name."""


class Track(Protocol[G, B]):
    traits: Traits[G, B]
    scoring: ScoringRules

    def fit_lengths(self, challenge: Challenge, context_tokens: int) -> dict[str, Any]:
        """Return the settings that make the challenge's requests fit a model's context."""

    def plan_hidden(
        self, challenge: Challenge, texts: Mapping[str, str], cases: int | None
    ) -> RecordingPlan:
        """Say what to record of hidden texts. It needs no model, so a mistake shows at once."""

    def record(self, context: RunContext, options: RecordingPlan) -> G:
        """Record the baseline on the organiser's texts."""

    def data_faults(self, challenge: Challenge, public: G, bundle: B | None) -> list[str]:
        """Say why the bundle, or else the public golden, does not suit the challenge."""

    def measure(self, context: RunContext, entry: Entry[G], checkpoint: Checkpointer) -> None:
        """Run the gates and the measurement, and store their records. Fails by RunError."""

    def sum_up(self, records: Records) -> AnyFigures:
        """Reduce a finished hidden run's or shard's measurements to the few that it publishes."""

    def coverage_faults(self, records: Records, public: G, bundle: B | None) -> list[str]:
        """Say where the records cover less than these trusted files call for."""

    def describe(self, challenge: Challenge) -> list[Row]:
        """Say what an official score is about: the model first, the lengths and the formula."""

    def summarise(self, score: Score) -> list[Row]:
        """Put the figures, gates and floors into words."""


@dataclass(frozen=True)
class Checked:
    """What `referee check` found."""

    rows: list[Row]
    failure: RunError | None


@dataclass(frozen=True)
class NoiseSample:
    """Sessions that were timed outside a run. `resized` turns the parts' counts into settings."""

    sessions: Sequence[Session]
    scored: Scored
    parts: Sequence[TimedPart]
    resized: Callable[[Sequence[int]], dict[str, Any]]


class TimedTrack(Track[G, B], Protocol[G, B]):
    """A track whose submissions are runtimes."""

    def check(
        self,
        context: RunContext,
        candidate: Engine,
        public: G,
        questions: QuestionSet | None,
        mode: Mode,
    ) -> Checked:
        """Run the public gates, with no timing."""

    def sample_noise(
        self, context: RunContext, candidate: Engine, public: G, sessions: int
    ) -> NoiseSample:
        """Time official sessions on the public data, to study the timing itself."""
