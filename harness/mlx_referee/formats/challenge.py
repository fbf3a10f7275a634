"""challenge.toml: the organiser's rules."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from mlx_referee.errors import DocumentError, UsageError
from mlx_referee.formats.documents import read_document, to_document
from mlx_referee.formats.parsing import read_data
from mlx_referee.formats.questions import ANSWER_TOKENS, MAX_QUESTIONS
from mlx_referee.formats.scenarios import MAX_SCENARIOS, Scenario, scenario_contradictions
from mlx_referee.formats.settings import (
    DEFAULT_BUDGET,
    DEFAULT_FLOOR,
    MAX_SESSIONS,
    ChatSettings,
    Limits,
    Model,
    WorkerSettings,
)
from mlx_referee.formats.types import (
    Amount,
    Commit,
    Document,
    Fraction,
    Mode,
    ModelName,
    Name,
    Part,
    Positive,
    Quantity,
    RepoId,
    Sha256,
    TrackName,
)
from mlx_referee.formats.unused_keys import unused_key_faults, written_keys

FILE_NAME = "challenge.toml"
PUBLIC_GOLDEN = "public/golden.json"
PUBLIC_QUESTIONS = "public/questions.json"
PUBLIC_TEXTS = "public/texts"
PUBLIC_CONVERSATIONS = "public/conversations.jsonl"

Attempts = Annotated[int, Meta(ge=1, le=1_000_000)]
SeasonName = Annotated[str, Meta(max_length=60)]


class BoardRules(Part, frozen=True, kw_only=True):
    """`attempts` is how many official runs each author has in a season.

    `season` names the next season to begin. Without it, seasons are numbered.
    """

    attempts: Attempts = 20
    season: SeasonName = ""


RepoPattern = Annotated[
    str, Meta(pattern="^[A-Za-z0-9._*/-]{1,200}$", description="owner/name, where * is any text")
]
SPECIALISTS = (
    "yuhuili/EAGLE*",
    "FasterDecoding/medusa-*",
    "ankner/hydra-*",
    "HArmonizedSS/HASS-*",
    "OpenVINO/*FastDraft*",
)


class PinnedModel(Part, frozen=True, kw_only=True):
    id: RepoId
    revision: Commit


PlainRule = Annotated[str, Meta(min_length=8, max_length=2000)]


class ReviewRules(Part, frozen=True, kw_only=True):
    """`dataset` is the repository that the held-out conversations come from, if there is one.

    `turns` and `tokens` are the reviewer's budget for each check, and `total_seconds` for all four.
    `rules` are for a runtime's method, in plain words. With any, its score awaits a review.
    """

    rules: Annotated[tuple[PlainRule, ...], Meta(max_length=20)] = ()
    model: ModelName = "claude-opus-5-6"
    dataset: RepoId | None = None
    specialists: Annotated[tuple[RepoPattern, ...], Meta(max_length=100)] = SPECIALISTS
    specialist_models: Annotated[tuple[PinnedModel, ...], Meta(max_length=20)] = ()
    turns: Annotated[int, Meta(ge=2, le=500)] = 40
    tokens: Annotated[int, Meta(ge=1000, le=100_000_000)] = 2_000_000
    retries: Annotated[int, Meta(ge=0, le=10)] = 3
    total_seconds: Quantity = 1800.0
    fresh_conversations: Annotated[int, Meta(ge=3, le=1000)] = 8
    fresh_tokens: Annotated[int, Meta(ge=8, le=8192)] = 48
    max_tau_ratio: Annotated[float, Meta(gt=1, le=1000)] = 2.0
    model_mb: Quantity = 8000.0
    unpacked_mb: Quantity = 8000.0
    scan_seconds: Quantity = 1200.0


SessionCount = Annotated[int, Meta(ge=2, le=MAX_SESSIONS)]
DecodeTokens = Annotated[int, Meta(ge=2, le=8192)]
Prefills = Annotated[int, Meta(ge=1, le=64)]
Repeats = Annotated[int, Meta(ge=1, le=64)]
PromptTokens = Annotated[int, Meta(ge=1, le=131072)]
QuestionCount = Annotated[int, Meta(ge=1, le=MAX_QUESTIONS)]
EditablePath = Annotated[
    str,
    Meta(
        pattern="^submission(/[A-Za-z0-9_][A-Za-z0-9._-]{0,99}){0,8}$",
        description='"submission", or a file or folder in it such as "submission/kernels"',
    ),
]


class Workload(Part, frozen=True, kw_only=True):
    prompt_tokens: PromptTokens = 512
    chunk_tokens: PromptTokens = 128
    question_tokens: PromptTokens = 1000
    schedule: Literal["auto", "interleaved", "exclusive"] = "auto"
    stint_seconds: Literal["auto"] | Annotated[float, Meta(ge=0, le=1_000_000)] = "auto"
    gpu_repeats: Repeats = 5
    settle_seconds: Annotated[float, Meta(ge=0, le=86_400)] = 60.0
    cold_files: bool = False


class Plan(Part, frozen=True, kw_only=True):
    """How much a run times. A session prefills `prefills` prompts and decodes after the first."""

    sessions: SessionCount = 8
    decode_tokens: DecodeTokens = 256
    prefills: Prefills = 4
    max_questions: QuestionCount = MAX_QUESTIONS


class PreviewPlan(Plan, frozen=True, kw_only=True):
    sessions: SessionCount = 6
    decode_tokens: DecodeTokens = 128
    prefills: Prefills = 2


class QuickPlan(Plan, frozen=True, kw_only=True):
    sessions: SessionCount = 4
    decode_tokens: DecodeTokens = 32
    prefills: Prefills = 1
    max_questions: QuestionCount = 3


class Scoring(Part, frozen=True, kw_only=True):
    decode_weight: Fraction = 0.75
    prefill_weight: Fraction = 0.25
    decode_floor: Annotated[float, Meta(ge=0, le=10)] = 0.95
    prefill_floor: Annotated[float, Meta(ge=0, le=10)] = 0.95
    max_half_width: Positive = 0.05
    plausible_up_to: Quantity = 10.0

    @property
    def weights(self) -> dict[str, float]:
        return {"decode_weight": self.decode_weight, "prefill_weight": self.prefill_weight}


class Allowance(Part, frozen=True, kw_only=True):
    """A lower precision that the rules allow, with the errors that `referee mutants` measured."""

    name: Name
    error: Amount
    tail_error: Amount


class Fidelity(Part, frozen=True, kw_only=True):
    """What counts as the same model.

    The budget rule holds a candidate's mean error to `budget` times the baseline's, or to `floor`.
    The tolerance rule holds each top logit to `tolerance`, or with a GPU to `gpu_tolerance`.
    """

    rule: Literal["budget", "tolerance"] = "budget"
    budget: Annotated[float, Meta(ge=1, le=1000)] = DEFAULT_BUDGET
    floor: Quantity = DEFAULT_FLOOR
    allow: Annotated[tuple[Allowance, ...], Meta(max_length=20)] = ()
    tolerance: Quantity = 0.01
    gpu_tolerance: Quantity = 1.0


class Private(Part, frozen=True, kw_only=True):
    """The digests of the hidden bundle, and of deferred texts. `referee private` writes them."""

    sha256: Sha256 | None = None
    sources: Sha256 | None = None


class Semantic(Part, frozen=True, kw_only=True):
    """The judge. `required` makes its gate a hard one in official runs."""

    required: bool = False
    min_pass_count: QuestionCount = 1
    model: ModelName = "claude-sonnet-5-6"
    concurrency: Annotated[int, Meta(ge=1, le=64)] = 4
    retries: Annotated[int, Meta(ge=0, le=10)] = 3
    total_seconds: Quantity = 600.0


class Draft(Part, frozen=True, kw_only=True):
    """The draft track's contract. The score is tau, scaled from `floor` to `ceiling`."""

    prompt_tokens: PromptTokens = 1536
    continuation_tokens: DecodeTokens = 256
    max_draft_tokens: Annotated[int, Meta(ge=1, le=256)] = 16
    concurrency: Annotated[int, Meta(ge=1, le=256)] = 32
    health_seconds: Quantity = 300.0
    request_seconds: Quantity = 60.0
    transport_retries: Annotated[int, Meta(ge=0, le=10)] = 2
    max_failed_share: Fraction = 0.05
    total_seconds: Quantity = 10_800.0
    cpu_seconds_per_token: Quantity | None = None
    floor: Quantity = 1.0
    ceiling: Quantity = 5.0
    plausible_up_to: Quantity = 8.0
    quick_conversations: SessionCount = 3


class Challenge(Document, frozen=True, kw_only=True):
    """The rules of a challenge, as challenge.toml states them."""

    SCHEMA = "challenge"
    TYPED = True

    name: Name
    track: TrackName = "speed"
    editable: Annotated[tuple[EditablePath, ...], Meta(min_length=1, max_length=100)] = (
        "submission",
    )
    model: Model
    private: Private = Private()
    worker: WorkerSettings = WorkerSettings()
    chat: ChatSettings = ChatSettings()
    workload: Workload = Workload()
    official: Plan = Plan()
    preview: PreviewPlan = PreviewPlan()
    quick: QuickPlan = QuickPlan()
    scenario: Annotated[tuple[Scenario, ...], Meta(max_length=MAX_SCENARIOS)] = ()
    score: Scoring = Scoring()
    fidelity: Fidelity = Fidelity()
    semantic: Semantic = Semantic()
    draft: Draft = Draft()
    review: ReviewRules = ReviewRules()
    board: BoardRules = BoardRules()
    limits: Limits = Limits()

    def plan(self, mode: Mode) -> Plan:
        plans = {"official": self.official, "preview": self.preview, "quick": self.quick}
        return plans[mode]

    def scenarios_for(self, mode: Mode, on_gpu: bool) -> list[Scenario]:
        """16-bit rounding can hide a lenient verifier, so an official GPU run has more tokens."""
        times = self.workload.gpu_repeats if on_gpu and mode == "official" else 1
        return [replace(each, repeats=times * each.repeats) for each in self.scenario]

    @property
    def gpu_rounds(self) -> int:
        """The most times that an official run on a GPU does its sessions over.

        There each process has a speed of its own, which only more processes average out.
        """
        if self.track != "speed" or self.worker.device == "cpu":
            return 1
        return min(self.workload.gpu_repeats, MAX_SESSIONS // self.official.sessions)

    @property
    def golden_steps(self) -> int:
        return max(plan.decode_tokens for plan in (self.official, self.preview, self.quick))

    @property
    def max_tokens(self) -> int:
        """The most tokens that a runtime has to hold in one request."""
        if self.track == "draft":
            return self.draft.prompt_tokens + self.draft.continuation_tokens
        timed = [scenario.shape.max_tokens for scenario in self.scenario]
        longest = max(timed, default=self.workload.prompt_tokens + self.golden_steps)
        return max(longest, self.workload.question_tokens + ANSWER_TOKENS)


def read_challenge(folder: Path) -> Challenge:
    """Read the rules in order to judge or show a stored run, whatever keys they have."""
    path = _challenge_file(folder)
    challenge = read_document(Challenge, path)
    _refuse(path, challenge_contradictions(challenge))
    return challenge


def read_challenge_to_run(folder: Path) -> Challenge:
    """Read the rules in order to run, check or prepare them. A key that does nothing is refused."""
    path = _challenge_file(folder)
    data = read_data(path, Challenge.MAX_BYTES)
    keys = written_keys(data)  # before an older version is given the keys of later ones
    challenge = to_document(Challenge, data, path)
    _refuse(path, unused_key_faults(challenge.track, keys))
    _refuse(path, challenge_contradictions(challenge))
    return challenge


def _challenge_file(folder: Path) -> Path:
    path = folder / FILE_NAME
    if not path.is_file():
        raise UsageError(f"{path}: not found. Name a challenge folder, or run `referee init DIR`.")
    return path


def _refuse(path: Path, faults: Iterable[str]) -> None:
    found = list(faults)
    if found:
        raise DocumentError(path, *found)


def challenge_contradictions(challenge: Challenge) -> Iterator[str]:
    """Yield each fault that the schema cannot see, because it lies between two keys."""
    model = challenge.model
    if (model.id is None) == (model.path is None):
        yield "model: needs either id and revision, or path. Give exactly one of id and path."
    elif model.id is not None and model.revision is None:
        yield "model.revision: is missing. Add the model's commit hash, so that it cannot change."
    elif model.path is not None and model.revision is not None:
        yield "model.revision: does not apply to a local path. Remove it; sha256 pins the files."
    yield from _repeated_toolchains(challenge.worker.toolchains)
    total = challenge.score.decode_weight + challenge.score.prefill_weight
    if not math.isclose(total, 1):
        yield f"score.decode_weight and score.prefill_weight: must add up to 1, not {total:g}."
    if (challenge.track == "generate") != bool(challenge.scenario):
        yield 'scenario: needs track = "generate", and that track needs a [[scenario]] table.'
    if challenge.scenario and challenge.fidelity.rule != "budget":
        yield 'fidelity.rule: must be "budget" on the generate track. Remove the key.'
    yield from scenario_contradictions(challenge.scenario)
    if challenge.review.rules and challenge.track == "draft":
        yield "review.rules: are for runtimes, and a drafter has its four checks. Remove them."
    if challenge.draft.floor >= challenge.draft.ceiling:
        yield "draft.floor: must be under draft.ceiling. Raise the ceiling."
    if challenge.workload.cold_files and challenge.workload.schedule == "interleaved":
        yield 'workload.cold_files: needs the exclusive schedule. Set schedule = "exclusive".'


def _repeated_toolchains(entries: Iterable[str]) -> Iterator[str]:
    for name, count in Counter(Path(entry).name for entry in entries).items():
        if count > 1:
            yield f"worker.toolchains: has two that are called {name!a}. Remove or rename one."
