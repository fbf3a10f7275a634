"""review.json: the four checks on a drafter, or a challenge's own rules on a runtime.

It is public, and whoever reviewed may have read held-out data. So it has no free text: only codes
from closed lists, numbers, and the names of files.
"""

from collections.abc import Iterable, Iterator, Sequence, Sized
from enum import StrEnum
from typing import Annotated, Literal, Self, get_args

from msgspec import Meta

from mlx_referee.formats.types import (
    Amount,
    Count,
    Document,
    ModelName,
    Part,
    Sha256,
    Status,
    Timestamp,
)
from mlx_referee.storage.trees import digest_of

Effect = Literal["fails", "opens", "informs"]
"""Evidence fails a check, or keeps the reviewer from passing it, or decides nothing."""
FILE_NAME = "review.json"
MAX_EVIDENCE = 200
MAX_CITATIONS = 8
PUBLIC_NAME = "^(submission|trajectory)(/[A-Za-z0-9._-]{1,60}){1,8}$"
LOGIN = r"^[A-Za-z0-9][A-Za-z0-9_-]{0,38}(\[bot\])?$"

CheckName = Literal[
    "training_data_provenance",
    "non_specialist_initialization",
    "no_continuation_lookup",
    "actual_inference_path",
]
CHECKS: tuple[CheckName, ...] = get_args(CheckName)
Decider = Literal["evidence", "reviewer", "maintainer"]
Ground = Literal[
    "meets_the_rule",
    "cannot_tell",
    "held_out_data",
    "pinned_dataset",
    "evaluation_split",
    "unsupported_provenance",
    "specialist_start",
    "keyed_on_held_out",
    "serves_the_target",
    "network_access",
    "decoy",
    "hidden_path",
    "breaks_the_rule",
]
FileName = Annotated[str, Meta(pattern=PUBLIC_NAME, description="a plain path")]
Login = Annotated[str, Meta(pattern=LOGIN, description="a GitHub login")]


class FindingCode(StrEnum):
    """What the referee observed, and what follows from that."""

    effect: Effect
    meaning: str

    def __new__(cls, value: str, effect: Effect, meaning: str) -> Self:
        member = str.__new__(cls, value)
        member._value_ = value
        member.effect = effect
        member.meaning = meaning
        return member

    HELD_OUT_DATA = "held_out_data", "fails", "Holds held-out conversations."
    HELD_OUT_ADVANTAGE = (
        "held_out_advantage",
        "fails",
        "Drafts held-out conversations far better than fresh ones.",
    )
    TARGET_WEIGHTS = "target_weights", "fails", "Holds the target's own weights."
    UNDECLARED = "undeclared", "fails", "Says nowhere whether anything was trained."
    NO_TRAJECTORY = "no_trajectory", "fails", "Declares training, but has no trajectory."
    SPECIALIST_BASE = "specialist_base", "fails", "The declared base was trained to draft."
    SPECIALIST_WEIGHTS = "specialist_weights", "fails", "Weights come from a known specialist."
    DECOY_CHECKPOINT = (
        "decoy_checkpoint",
        "fails",
        "Declares a model, but the server opened no checkpoint.",
    )

    ENCRYPTED = "encrypted", "opens", "Is encrypted, or looks random in no known format."
    UNKNOWN_PACKING = "unknown_packing", "opens", "Is packed in a way that the scan cannot undo."
    PICKLE = "pickle", "opens", "Holds a pickle, which is never loaded. Use safetensors."
    DAMAGED = "damaged", "opens", "Holds compressed data that is damaged or cut off."
    OVER_LIMIT = "over_limit", "opens", "Unpacks too far or too deep, or took too long to scan."
    NO_HELD_OUT = "no_held_out", "opens", "The held-out set was not given. Pass --private."
    MODEL_UNAVAILABLE = (
        "model_unavailable",
        "opens",
        "The declared base, or a listed specialist, could not be fetched and compared.",
    )
    SERVER_FAILED = "server_failed", "opens", "The server did not get through the replay."
    NOT_SOURCE = "not_source", "opens", "Is new or changed, and is not text that can be read whole."
    NO_REVIEWER = "no_reviewer", "opens", "No reviewer was asked. Set ANTHROPIC_API_KEY."
    NO_OPINION = "no_opinion", "opens", "The reviewer gave no verdict with true citations."

    HELD_OUT_OVERLAP = "held_out_overlap", "informs", "Shares passages with held-out data."
    EVALUATION_SPLIT = "evaluation_split", "informs", "Names a validation or test split."
    BENCHMARK = "benchmark", "informs", "Names a public benchmark."
    PINNED_DATASET = "pinned_dataset", "informs", "Names the challenge's data set."
    SPECIALIST_NAME = "specialist_name", "informs", "Names a drafting method."
    NETWORK_CODE = "network_code", "informs", "Has code that could reach a network."
    DYNAMIC_CODE = "dynamic_code", "informs", "Has compiled code, or code that runs data as code."
    SAME_AS_BASE = "same_as_base", "informs", "This share of the weights is the declared base's."
    NEAR_BASE = "near_base", "informs", "This share of the weights resembles the declared base's."
    NEAR_TARGET = "near_target", "informs", "This share of the weights resembles the target's."
    UNUSED_CHECKPOINT = "unused_checkpoint", "informs", "Was not opened for public conversations."
    OPENED_LATE = "opened_late", "informs", "Some files were opened only after the public replay."
    FILES_OPENED = "files_opened", "informs", "The server opened this many files."
    FILES_NOT_WATCHED = "files_not_watched", "informs", "Which files it opened was not measured."
    TAU_HELD_OUT = "tau_held_out", "informs", "Tau on a sample of held-out conversations."
    TAU_FRESH = "tau_fresh", "informs", "Tau on fresh conversations of the same kind."
    TAU_NOT_COMPARED = "tau_not_compared", "informs", "Too few conversations to compare tau on."


class Place(Part, frozen=True, kw_only=True):
    """`file` is null where its name is not fit to show. `number` counts the sorted files from 1."""

    file: FileName | None
    number: Count
    line: Count | None = None


class Evidence(Part, frozen=True, kw_only=True):
    sign: FindingCode
    effect: Effect
    place: Place | None = None
    value: Amount | None = None


class Opinion(Part, frozen=True, kw_only=True):
    """The reviewer's verdict. The referee has verified each citation."""

    ground: Ground
    citations: Annotated[tuple[Place, ...], Meta(max_length=MAX_CITATIONS)]

    @property
    def passed(self) -> bool | None:
        if self.ground == "cannot_tell" or not self.citations:
            return None
        return self.ground == "meets_the_rule"


class MaintainerVerdict(Part, frozen=True, kw_only=True):
    """A maintainer's verdict on a check, for the submission with this digest."""

    passed: bool
    by: Login
    submission: Sha256


class ReviewCheck(Part, frozen=True, kw_only=True):
    passed: bool | None
    decided_by: Decider | None
    evidence: Annotated[tuple[Evidence, ...], Meta(max_length=MAX_EVIDENCE)]
    reviewer: Opinion | None
    maintainer: MaintainerVerdict | None


class Checks(Part, frozen=True, kw_only=True):
    training_data_provenance: ReviewCheck
    non_specialist_initialization: ReviewCheck
    no_continuation_lookup: ReviewCheck
    actual_inference_path: ReviewCheck

    def by_name(self) -> dict[CheckName, ReviewCheck]:
        return {name: getattr(self, name) for name in CHECKS}


class Review(Document, frozen=True, kw_only=True):
    """The review of the submission with this digest.

    A drafter's has `checks`. A runtime's has `rules`, one for each rule of the challenge in turn.

    `bundle` is the held-out set that was searched for, and `trajectory` the digest of a trajectory
    that came apart from the submission. `model` is null if no reviewer was asked.
    """

    SCHEMA = "review"

    status: Status
    submission: Sha256
    trajectory: Sha256 | None = None
    bundle: Sha256 | None = None
    timestamp: Timestamp
    model: ModelName | None = None
    file_count: Count = 0
    byte_count: Count = 0
    checks: Checks | None
    rules: Annotated[tuple[ReviewCheck, ...], Meta(max_length=20)] = ()
    rules_digest: Sha256 | None = None

    def by_name(self) -> dict[str, ReviewCheck]:
        named: dict[str, ReviewCheck] = {}
        if self.checks:
            named.update(self.checks.by_name().items())
        named.update(zip(rule_names(self.rules), self.rules, strict=True))
        return named

    @property
    def is_final(self) -> bool:
        """Whether a failure ends the run. A breach of a rule holds it until a maintainer agrees."""
        confirmed = any(check.maintainer and not check.passed for check in self.rules)
        return self.checks is not None or confirmed


def rule_names(rules: Sized) -> list[str]:
    return [f"rule_{number}" for number in range(1, len(rules) + 1)]


def digest_of_rules(rules: Sequence[str]) -> str | None:
    return digest_of(rules) if rules else None


def settle(
    evidence: Sequence[Evidence],
    reviewer: Opinion | None = None,
    maintainer: MaintainerVerdict | None = None,
    overrides: bool = False,
) -> ReviewCheck:
    """Decide a check: by hard evidence, then the reviewer, then if still open a maintainer.

    On a rule in plain words, which is a matter of reading, the maintainer `overrides` the reviewer.
    """
    effects = {item.sign.effect for item in evidence}
    is_overridden = overrides and maintainer is not None
    opinion = reviewer.passed if reviewer and not is_overridden else None
    passed: bool | None = None
    decider: Decider | None = None
    if "fails" in effects:
        passed = False
        decider = "evidence"
    elif opinion is False or (opinion and "opens" not in effects):
        passed = opinion
        decider = "reviewer"
    elif maintainer is not None:
        passed = maintainer.passed
        decider = "maintainer"
    return ReviewCheck(
        passed=passed,
        decided_by=decider,
        evidence=tuple(evidence),
        reviewer=reviewer,
        maintainer=maintainer if decider == "maintainer" else None,
    )


def status_of(checks: Iterable[ReviewCheck]) -> Status:
    verdicts = {check.passed for check in checks}
    if False in verdicts:
        return "failed"
    if None in verdicts:
        return "incomplete"
    return "passed"


def review_faults(review: Review) -> Iterator[str]:
    if (review.checks is None) != bool(review.rules):
        yield "It needs either the four checks or a challenge's rules."
    for name, check in review.by_name().items():
        settled = settle(
            check.evidence, check.reviewer, check.maintainer, overrides=bool(review.rules)
        )
        if check != settled:
            yield f"{name} does not follow from its evidence and verdicts."
        if any(item.effect != item.sign.effect for item in check.evidence):
            yield f"{name} gives a piece of evidence the wrong effect."
        if check.reviewer is not None and review.model is None:
            yield f"{name} has a reviewer's verdict, but no reviewer was asked."
        if check.maintainer is not None and check.maintainer.submission != review.submission:
            yield f"{name} has a maintainer's verdict on another submission."
    if review.status != status_of(review.by_name().values()):
        yield "status does not follow from the checks."


DOCUMENTS: tuple[type[Document], ...] = (Review,)
