"""All that the pipeline and the commands ask of a track, so that none asks which track it is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from mlx_referee.contest.tracks.context import AnyGolden, Entry, G, RunContext
from mlx_referee.errors import Code, DocumentError, RunError, UsageError
from mlx_referee.formats.challenge import PUBLIC_GOLDEN, Challenge
from mlx_referee.formats.golden import Golden
from mlx_referee.formats.private import Bundle, CorpusBundle, DraftBundle
from mlx_referee.formats.questions import Question, QuestionSet
from mlx_referee.formats.records import Records
from mlx_referee.formats.score import AnyMetrics, Estimates, Gates, Noise, Row, Score
from mlx_referee.formats.timings import Change, Session
from mlx_referee.formats.totals import AnyFigures
from mlx_referee.formats.types import Device, Document, Mode, Side
from mlx_referee.measure.sample_size import TimedPart
from mlx_referee.measure.sessions import STINT_SECONDS
from mlx_referee.measure.speedups import EstimatedSpeedup
from mlx_referee.progress import Progress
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


class TokenCounts(NamedTuple):
    """How many tokens a side reads and writes."""

    prompt: float
    output: float


@dataclass(frozen=True)
class TextsByKind:
    """An organiser's texts by name. Each conversation is its messages, as JSON."""

    prose: Mapping[str, str]
    conversations: Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class UnusedFlags:
    """Flags of a command that do nothing on a track, and the message that refuses them."""

    command: str
    flags: tuple[str, ...]
    message: str


CASES_AND_SEED = UnusedFlags(
    command="golden",
    flags=("--cases", "--seed"),
    message="--cases and --seed: apply only to a golden that the speed track makes from texts."
    " Leave them out.",
)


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


ScoringRules = Mapping[int, Callable[[Challenge, Records], Assessment]]
"""Each version of a track's scoring rule. All are pure, and none changes once it is released."""


class Checkpointer(Protocol):
    def __call__(self, *documents: Document) -> None:
        """Store these records and the score so far, so that a killed run leaves a valid folder."""


@dataclass(frozen=True)
class Checked:
    """What `referee check` found."""

    rows: list[Row]
    failure: RunError | None


@dataclass(frozen=True)
class NoiseSample:
    """Sessions that were timed outside a run. `resized` turns the parts' counts into settings."""

    sessions: Sequence[Session]
    overall: EstimatedSpeedup
    parts: Sequence[TimedPart]
    resized: Callable[[Sequence[int]], dict[str, Any]]


def stale_data_error(path: Path, faults: Sequence[str]) -> DocumentError:
    """Return the error for a public golden or question file that does not suit its challenge."""
    return DocumentError(path, *(f"{fault} Remake it with `referee golden`." for fault in faults))


class Track(ABC, Generic[G, B]):
    """A kind of contest. `G` is the type of its golden, and `B` that of its hidden bundle."""

    required_files: tuple[str, ...]
    """What a submission must have."""
    public_texts: str
    """What the public golden is made from, within the challenge's folder."""
    bundle_kind: type[B]
    scoring: ScoringRules
    unused_flags: tuple[UnusedFlags, ...] = ()
    transformed_sides: tuple[Side, ...]
    """The sides whose weights the transform job makes."""
    runs_a_server: bool
    """Whether the sandbox has to let a submission listen."""
    has_public_gate: bool
    """Without one, `referee check` does a whole run."""
    par: float
    """The score that a season's first record has to beat."""
    unit: str
    lede: str
    """What a score says, up to the model's name."""
    hidden_failure_advice: str
    """What a contestant is told about a failure on hidden data."""
    private_usage: str
    """The flags with which `referee private` is given the hidden material."""

    # Setting up a challenge

    def check_flags(self, command: str, given: Mapping[str, bool]) -> None:
        """Refuse a flag that does nothing on this track. `given` says which ones the user gave."""
        for unused in self.unused_flags:
            if unused.command == command and any(given[flag] for flag in unused.flags):
                raise UsageError(unused.message)

    @abstractmethod
    def fit_lengths(self, challenge: Challenge, context_tokens: int) -> dict[str, Any]:
        """Return the settings that make the challenge's requests fit a model's context."""

    def scenario_lengths(
        self, challenge: Challenge, prompt_tokens: int | None, decode_tokens: int | None
    ) -> dict[str, Any]:
        """Return the settings that make these its scenarios' longest lengths, if it has any."""
        return {}

    def session_tokens(self, challenge: Challenge, mode: Mode, on_gpu: bool) -> TokenCounts:
        """Say how much one side does in a session, on average."""
        plan = challenge.plan(mode)
        prompt_tokens = plan.prefills * challenge.workload.prompt_tokens
        return TokenCounts(prompt=prompt_tokens, output=plan.decode_tokens)

    def deferred_steps(self, name: str, folder: str) -> str:
        """Say how to finish the challenge that `referee init --defer` wrote in `folder`."""
        return (
            f"It has no golden yet. Make one here with `referee golden {folder}`, or run the\n"
            f'"{name} prepare" workflow and commit the files that it makes.'
            " That also estimates a run's time."
        )

    def survey(
        self,
        context: RunContext,
        public: G,
        questions: QuestionSet | None,
        clock: Callable[[], float],
    ) -> list[str]:
        """Try the baseline on this machine, and return paragraphs on what that showed.

        `clock` counts the loads that a kept worker skips.
        """
        return []

    # Recording the public and the hidden data

    @abstractmethod
    def read_texts(self, paths: Sequence[Path], encoding: str | None) -> Mapping[str, str]:
        """Read the organiser's files or folders. `encoding` is the one that the user named."""

    @abstractmethod
    def split_texts(self, texts: Mapping[str, str]) -> TextsByKind:
        """Tell prose from conversations, among what `read_texts` returned."""

    def texts_for_golden(self, source: Path) -> Mapping[str, str] | None:
        """Read the texts to record the public golden from. None means that there is no golden."""
        return self.read_texts([source / self.public_texts], None)

    def steps_to_use_own_texts(self) -> str:
        """Say, within a sentence, how a contestant puts other texts in the public ones' place."""
        return f"replace {self.public_texts} with your own, run `referee golden`"

    @abstractmethod
    def plan_hidden(
        self, challenge: Challenge, texts: Mapping[str, str], case_count: int | None
    ) -> RecordingPlan:
        """Say what to record of hidden texts. It needs no model, so a mistake shows at once."""

    @abstractmethod
    def record(self, context: RunContext, plan: RecordingPlan) -> G:
        """Record the baseline on the organiser's texts."""

    def published_passages(self, context: RunContext, public: G) -> Sequence[str]:
        """Spell out the passages of the public golden that no hidden text may overlap."""
        return ()

    @abstractmethod
    def make_bundle(
        self, context: RunContext, plan: RecordingPlan, questions: Sequence[Question]
    ) -> B:
        """Record the hidden bundle."""

    def bundle_without_model(
        self, plan: RecordingPlan, questions: Sequence[Question], progress: Progress
    ) -> B | None:
        """Make the hidden bundle, if that takes no model."""
        return None

    # Reading and checking that data

    @abstractmethod
    def read_golden(self, path: Path) -> G:
        """Read a challenge's public golden, or a run's copy of it."""

    def read_logit_golden(self, source: Path) -> Golden | None:
        """Read a challenge's public golden, if it records the baseline's logits."""
        return None

    def public_question_file(self, source: Path) -> Path | None:
        """Return the file of the public questions that a run asks, if there are any."""
        return None

    @abstractmethod
    def data_faults(self, challenge: Challenge, public: G, bundle: B | None) -> list[str]:
        """Say why the bundle, or else the public golden, does not suit the challenge."""

    def public_data_error(self, source: Path, faults: Sequence[str]) -> DocumentError:
        """Return the error for faults in the public data, which names the file to put right."""
        return stale_data_error(source / PUBLIC_GOLDEN, faults)

    # Running

    def require_current(self, challenge: Challenge, public: G, bundle: B | None = None) -> None:
        """Refuse to judge by rules or data that only `referee upgrade` can make sound."""
        return

    @abstractmethod
    def shard_fault(self, challenge: Challenge, mode: Mode, count: int) -> str | None:
        """Say why a run cannot be shared out among `count` machines, if it cannot."""

    def rounds(self, challenge: Challenge, mode: Mode, device: Device, bundle: B) -> int:
        """Say how many times over a hidden run does its sessions."""
        return 1

    def stint_seconds(self, challenge: Challenge, device: Device) -> float:
        """Say how long one side works before the other goes on."""
        given = challenge.workload.stint_seconds
        return self._automatic_stint_seconds(device) if given == "auto" else given

    def _automatic_stint_seconds(self, device: Device) -> float:
        return STINT_SECONDS

    @abstractmethod
    def measure(self, context: RunContext, entry: Entry[G], checkpoint: Checkpointer) -> None:
        """Run the gates and the measurement, and store their records. Fails by RunError."""

    # Judging and reporting

    @abstractmethod
    def is_reviewed(self, challenge: Challenge) -> bool:
        """Say whether an official score is held until `referee review` has passed it."""

    @abstractmethod
    def sum_up(self, records: Records) -> AnyFigures:
        """Reduce a finished hidden run's or shard's measurements to the few that it publishes."""

    @abstractmethod
    def coverage_faults(self, records: Records, public: G, bundle: B | None) -> list[str]:
        """Say where the records cover less than these trusted files call for."""

    @abstractmethod
    def describe(self, challenge: Challenge) -> list[Row]:
        """Say what an official score is about: the model first, the lengths and the formula."""

    @abstractmethod
    def summarise(self, score: Score) -> list[Row]:
        """Put the figures, gates and floors into words."""
