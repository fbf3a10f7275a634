"""compare.json: what was measured of two versions of an engine, and what follows from that."""

from typing import Annotated, Literal

from msgspec import Meta

from mlx_referee.formats.divergence import Divergence, LayerSearch
from mlx_referee.formats.grades import MAX_OPTIONS, DraftCount, Grade, OptionUse
from mlx_referee.formats.identity import Machine
from mlx_referee.formats.load import MAX_RATES, LoadResult, PlannedLoad, SustainedRates
from mlx_referee.formats.scenarios import MAX_SCENARIOS, MAX_STREAMS
from mlx_referee.formats.timings import Change, Session, SideFigures
from mlx_referee.formats.types import (
    Amount,
    Commit,
    Count,
    Document,
    Fraction,
    Label,
    Name,
    Outcome,
    Part,
    Positive,
    Side,
    Status,
    Timestamp,
)

FILE_NAME = "compare.json"
CHANGED = "changed"
"""The model that stands for miniatures of the architectures that a diff touches."""
MINIATURE_PREFIX = "mini:"
MAX_NAMED_MODELS = 16
MAX_MODELS = 32
"""More than can be named, since `changed` stands for several miniatures."""
MAX_SESSIONS = 200
MAX_FINDINGS = 200
MAX_SUBJECTS = 8
MAX_TEXT = 300
MAX_DETAIL = 6000
OVERALL = "overall"
"""The name of a model's row as a whole."""
SAMPLER = "sampler"
PAST_1024 = "past-1024"
"""The names of the checks that are not a scenario's."""

RULE_VERSION = 2
"""The rule by which new comparisons get their table and verdict. `conclude` keeps every version.

Version 2 leaves out of an interval what a side loses by starting a session, as a contest does. It
gives `overall` half of a model's false alarms, and not one row's share. It also has `costs` and
`timed_seconds`.
"""
FIRST_WITH_ORDER_CORRECTION = 2
FIRST_WITH_WEIGHTED_ROWS = 2
FIRST_WITH_COSTS = 2

ShortText = Annotated[str, Meta(max_length=MAX_TEXT)]
Detail = Annotated[str, Meta(max_length=MAX_DETAIL)]
Stage = Literal["build", "load", "run"]
Stop = Literal["precision", "time", "count", "interrupt"]
"""What ended a model's sessions. A `count` is `--sessions`, `--quick`, or all that a file holds."""
CheckDepth = Literal["logits", "top tokens", "text"]
"""What the checks could see. A server shows its best tokens' log-probabilities, or only text."""
CostName = Literal["loading", "first request", "new lengths", "peak memory"]


class ComparedSide(Part, frozen=True, kw_only=True):
    """BASE or HEAD, as it was named. Only a git ref has a `commit`."""

    given: ShortText
    commit: Commit | None
    engine: ShortText
    options: Annotated[tuple[ShortText, ...], Meta(max_length=MAX_OPTIONS)] = ()
    """Each is NAME=VALUE."""


class Trouble(Part, frozen=True, kw_only=True):
    """What stopped a comparison. With no `side`, the fault is this machine's."""

    side: Side | None
    stage: Stage
    detail: Detail


class Imported(Part, frozen=True, kw_only=True):
    """A module that a side's workers loaded. It is `own` if it came from that side's files."""

    side: Side
    module: Label
    version: Label
    own: bool


class Lengths(Part, frozen=True, kw_only=True):
    """The tokens that a request adds to its conversation, and those of its reply."""

    prompt: Count
    reply: Count


_TurnLengths = Annotated[tuple[Lengths, ...], Meta(max_length=MAX_STREAMS)]
"""One for each of the requests that are sent at once."""


class Planned(Part, frozen=True, kw_only=True):
    """A scenario that was asked for. One that is part of a sweep has `sweep_tokens`."""

    name: Name
    shape: Label
    sweep_tokens: Count | None
    skipped: Label | None
    named: bool = False
    """Whether the user asked for it by name, so that a pass needs it."""
    turns: Annotated[tuple[_TurnLengths, ...], Meta(max_length=MAX_STREAMS)] = ()


class Check(Part, frozen=True, kw_only=True):
    """What the reference's replay made of one part of the timed text. The errors are of logits."""

    name: Name
    outcome: Outcome
    tokens: Count = 0
    error: Amount | None = None
    base_error: Amount | None = None
    allowed_error: Amount | None = None
    reason: Detail = ""


CheckVerdict = Literal["failed", "changed", "already broken", "fixed", "new", "passed", "skipped"]
"""The gravest comes first. A change fails too, unless it is accepted."""


class CheckFinding(Part, frozen=True, kw_only=True):
    """The cases of one check that have one verdict. Unless they passed, one of them is shown."""

    check: Name
    verdict: CheckVerdict
    cases: Count
    ran_on: Annotated[tuple[Label, ...], Meta(max_length=MAX_SUBJECTS)] = ()
    """Each model that they ran on, with the type that it computed in."""
    request: Detail = ""
    base: Detail = ""
    head: Detail = ""
    """What each side did."""
    note: Detail = ""
    """How the sides differ, or why the cases were skipped."""
    error: Amount | None = None
    base_error: Amount | None = None
    allowed_error: Amount | None = None
    command: Detail = ""
    """The line that repeats this check alone."""
    graded: bool = False
    """Whether it is a change of the logits that a grade measures, so that `max_kl` can pass it."""


class ModelRecord(Part, frozen=True, kw_only=True):
    """All that was measured with one model, on one machine."""

    model: ShortText
    revision: Commit | None = None
    base_model: ShortText | None = None
    base_revision: Commit | None = None
    """BASE's, if `model` is a conversion that only HEAD ran."""
    machine: Machine | None = None
    imports: Annotated[tuple[Imported, ...], Meta(max_length=64)] = ()
    scenarios: Annotated[tuple[Planned, ...], Meta(max_length=MAX_SCENARIOS)] = ()
    load: PlannedLoad | None = None
    sessions: Annotated[tuple[Session, ...], Meta(max_length=MAX_SESSIONS)] = ()
    checks: Annotated[tuple[Check, ...], Meta(max_length=MAX_SCENARIOS + MAX_RATES + 3)] = ()
    findings: Annotated[tuple[CheckFinding, ...], Meta(max_length=MAX_FINDINGS)] = ()
    layer_search: LayerSearch | None = None
    checked_by: CheckDepth = "logits"
    timed: bool = True
    """Whether it was meant to be timed."""
    graded: bool = False
    """Whether it was meant to be graded, for its weights or its options."""
    grade: Grade | None = None
    option_uses: Annotated[tuple[OptionUse, ...], Meta(max_length=2 * MAX_OPTIONS)] = ()
    drafts: Annotated[tuple[DraftCount, ...], Meta(max_length=2)] = ()
    stopped_by: Stop | None = None
    seconds: Amount | None = None
    """All of its time, which `--time` limits."""
    seconds_before_timing: Amount | None = None
    """The part of that before the first timed request."""
    trouble: Trouble | None = None


class Result(Part, frozen=True, kw_only=True):
    """One row of the table. `speedup` is above 1 when HEAD is faster.

    `ci95` is widened for the number of rows, so that all hold at once 19 times in 20.
    `too_slow` says that the whole of it lies beyond `max_slowdown`.
    """

    model: ShortText
    scenario: Name
    speedup: Positive | None = None
    ci95: tuple[Amount, Amount] | None = None
    change: Change | Literal["skipped"] = "skipped"
    too_slow: bool = False
    same_model: bool | None = None
    base: SideFigures | None = None
    head: SideFigures | None = None


class Cost(Part, frozen=True, kw_only=True):
    """What a side pays apart from its steady speed. `ratio` is above 1 when HEAD's is larger.

    `base` and `head` are in seconds, or in GB for memory. `ci95` is widened for the number of
    costs. None of them fails a comparison, but the headline names one that is `clearly_worse`.
    """

    model: ShortText
    name: CostName
    base: Amount
    head: Amount
    ratio: Positive
    ci95: tuple[Amount, Amount]
    clearly_worse: bool


class Quality(Part, frozen=True, kw_only=True):
    """How far HEAD, on `head_model`, is from BASE's `model` in float32.

    `kl` is the mean KL divergence for a token, in nats, and `kl_ci95` its interval over the texts.
    `perplexity_ratio` is HEAD's over BASE's. `under_limit` is null if there is no `max_kl`.
    """

    model: ShortText
    head_model: ShortText
    tokens: Count
    kl: Amount
    kl_ci95: tuple[Amount, Amount]
    kl_p99: Amount
    top1_agreement: Fraction
    perplexity_ratio: Amount
    under_limit: bool | None


CommitFinding = Literal["good", "bad", "unclear", "broken"]


class BisectionStep(Part, frozen=True, kw_only=True):
    """One commit that a bisection tried. `looks` counts the comparisons that it took."""

    commit: Commit
    finding: CommitFinding
    looks: Count
    speedup: Positive | None


class Suspect(Part, frozen=True, kw_only=True):
    commit: Commit
    subject: ShortText


class Bisection(Part, frozen=True, kw_only=True):
    """The first bad commit is among `suspects`. They are several only if some were stepped over."""

    model: ShortText
    fault: Literal["slower", "another model"]
    commits: Count
    steps: Annotated[tuple[BisectionStep, ...], Meta(max_length=100)]
    suspects: Annotated[tuple[Suspect, ...], Meta(min_length=1, max_length=100)]


_Rows = Annotated[tuple[Result, ...], Meta(max_length=MAX_MODELS * MAX_SCENARIOS)]


class Comparison(Document, frozen=True, kw_only=True):
    """The fields before `rule_version` follow from those after it, by that rule.

    `same_model` is null if that could not be checked for every model.
    """

    SCHEMA = "compare"
    MAX_BYTES = 64 << 20

    status: Status = "incomplete"
    same_model: bool | None = None
    results: _Rows = ()
    overall: _Rows = ()
    """For each model that has several scenarios, their geometric mean."""
    costs: Annotated[tuple[Cost, ...], Meta(max_length=4 * MAX_MODELS)] = ()
    loads: Annotated[tuple[LoadResult, ...], Meta(max_length=MAX_MODELS * MAX_RATES)] = ()
    sustained: Annotated[tuple[SustainedRates, ...], Meta(max_length=MAX_MODELS)] = ()
    quality: Annotated[tuple[Quality, ...], Meta(max_length=MAX_MODELS)] = ()
    timed_seconds: Amount | None = None
    """How long a side was on the clock, for the rows of `results` and `loads`."""
    divergence: Divergence | None = None
    """Where the sides first differ, in the first model whose `layer_search` found a place."""
    rule_version: Annotated[int, Meta(ge=1, le=RULE_VERSION)] = RULE_VERSION
    created: Timestamp
    base: ComparedSide
    head: ComparedSide
    max_slowdown: Amount
    limits_speed: bool = True
    """Whether to be slower than `max_slowdown` fails."""
    max_kl: Amount | None = None
    """A graded difference passes if the whole of its interval is under this."""
    quick: bool
    precision: Amount | None = None
    """The half-width at which a model's sessions were to stop. It is null for a fixed count."""
    time_limit_seconds: Amount | None = None
    """For each model."""
    seconds: Amount | None = None
    """All of its time, with the builds."""
    interrupted: bool = False
    command: Detail = ""
    """The line that repeats the comparison."""
    accept_change: bool = False
    self_check: bool = False
    """Whether both sides are what is installed, so that any fault fails."""
    trouble: Trouble | None = None
    bisection: Bisection | None = None
    models: Annotated[tuple[ModelRecord, ...], Meta(max_length=MAX_MODELS)] = ()
