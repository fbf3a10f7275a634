"""The records that jobs write. Each job writes its own and edits no other."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal, Self, TypeVar

from msgspec import Meta
from msgspec.structs import replace

from mlx_referee.errors import Code
from mlx_referee.formats import scales
from mlx_referee.formats.challenge import Challenge, Plan, Repeats
from mlx_referee.formats.identity import (
    MAX_SHARDS,
    Digests,
    Machine,
    Shard,
    ShardNumber,
    ToolchainVersions,
    shard_of,
)
from mlx_referee.formats.review import Review
from mlx_referee.formats.scenarios import MAX_SCENARIOS
from mlx_referee.formats.text import MAX_DETAIL_CHARACTERS
from mlx_referee.formats.timings import Schedule, Settling, WorkerRun
from mlx_referee.formats.totals import Figures, Totals
from mlx_referee.formats.types import (
    Amount,
    Commit,
    Count,
    Document,
    Label,
    Mode,
    Part,
    Sha256,
    Side,
    Timestamp,
)
from mlx_referee.formats.versions import FIRST_WITH_TOTALS, SCORING_VERSION
from mlx_referee.stats import PairSums

Job = Literal["setup", "transform", "benchmark", "answers", "judge", "validate"]
Gate = Literal["correctness", "fidelity", "first_token", "semantic", "floor", "review"]
ScoringVersion = Annotated[int, Meta(ge=1, le=SCORING_VERSION)]
NoiseSource = Literal["candidate", "baseline", "machine", "unknown"]
FloorKey = Annotated[
    str, Meta(pattern="^[A-Za-z0-9._-]{1,100}$", description="the key of a floor in challenge.toml")
]
F = TypeVar("F", bound=Figures)

MAX_ARTIFACT_BYTES = 64 << 20
_TRACE_ROW_BYTES = 100


class Failure(Part, frozen=True, kw_only=True):
    """`detail` is neutralised text, and is null once a submission has been given hidden data."""

    code: Code
    job: Job
    gate: Gate | None = None
    detail: Annotated[str, Meta(max_length=MAX_DETAIL_CHARACTERS)] | None = None


class JobRecord(Document, frozen=True, kw_only=True):
    failure: Failure | None = None

    def ended_by(self, failure: Failure) -> Self:
        return replace(self, failure=failure)


class SetupRecord(JobRecord, frozen=True, kw_only=True):
    """The rules in force, the inputs and the machine."""

    SCHEMA = "setup"

    scoring_version: ScoringVersion = SCORING_VERSION
    mode: Mode
    hidden: bool = False
    semantic_required: bool = False
    question_count: Count = 0
    rounds: Repeats = 1
    """How many times over the run does the sessions of its plan."""
    timestamp: Timestamp
    runner: Label = ""
    shard: Shard | None = None
    challenge: Challenge
    commit: Commit | None = None
    digests: Digests | None = None
    machine: Machine | None = None
    toolchains: ToolchainVersions = ()

    @property
    def plan(self) -> Plan:
        plan = self.challenge.plan(self.mode)
        return replace(plan, sessions=self.rounds * plan.sessions)

    @property
    def asks_questions(self) -> bool:
        return self.shard is None or self.shard.index == 1


class Weights(Part, frozen=True, kw_only=True):
    sha256: Sha256
    bytes: Count
    cached: bool


class TransformRecord(JobRecord, frozen=True, kw_only=True):
    """What each side's transform made of the reference checkpoint."""

    SCHEMA = "transform"

    baseline: Weights | None = None
    candidate: Weights | None = None


class PublicGate(Part, frozen=True, kw_only=True):
    """What the candidate got right on the public golden, before any failure.

    `tolerance` is the limit on any one logit. The lengths are those of further prompts, which are
    skipped if the baseline cannot do them.
    """

    passed: bool
    case_count: Count
    checked_steps: Count
    max_logit_error: Amount
    tolerance: Amount
    lengths_checked: Count = 0
    lengths_skipped: Count = 0


class Accuracy(Part, frozen=True, kw_only=True):
    """Both sides' error against the golden, and the most that the candidate's may be.

    Under a budget these are root mean squares. Under a tolerance they are the largest errors.
    """

    error: Annotated[Amount, scales.LOGIT_ERROR]
    baseline_error: Annotated[Amount, scales.LOGIT_ERROR]
    allowed_error: Annotated[Amount, scales.LOGIT_ERROR]


class Sampling(Part, frozen=True, kw_only=True):
    """How often each side wrote another token than the reference's sample, and by what gap.

    A gap is in logits, and its mean is over all the tokens.
    """

    tokens: Count
    other_tokens: Annotated[Count, scales.TALLY]
    baseline_other_tokens: Annotated[Count, scales.TALLY]
    allowed_other_tokens: Annotated[Count, scales.TALLY]
    mean_gap: Annotated[Amount, scales.MEAN_GAP]
    baseline_mean_gap: Annotated[Amount, scales.MEAN_GAP]
    allowed_mean_gap: Annotated[Amount, scales.MEAN_GAP]


class FirstTokenGate(Part, frozen=True, kw_only=True):
    """The questions' first tokens, and the candidate's time to them."""

    case_count: Count
    pass_count: Count
    mean_seconds: Annotated[Amount, scales.SECONDS]
    p50_seconds: Annotated[Amount, scales.SECONDS]
    max_seconds: Annotated[Amount, scales.SECONDS]


class ReplayTotals(Part, frozen=True, kw_only=True):
    """Sums over conversations.

    `accepted` counts, for each draft position, the steps at which it was accepted. `over_rival`
    has the rival's steps for its x and the candidate's for its y.
    """

    tokens_over_steps: PairSums
    over_rival: PairSums | None
    accepted: Annotated[tuple[Count, ...], Meta(max_length=256)]
    failed_requests: Count
    latency_p50_seconds: Amount
    latency_p95_seconds: Amount
    latency_max_seconds: Amount
    cpu_seconds_per_token: Amount
    peak_ram_gb: Amount


class BenchmarkRecord(JobRecord, frozen=True, kw_only=True):
    """The hard gates, whose timings are in the session records; or a drafter's replay.

    `accuracy` and `sampling` are over the timed tokens once those have passed, and until then over
    the public gate. A hidden run that ends without a score publishes no timings, so it has its
    `missed_floors` or its `noise_source` here.
    """

    SCHEMA = "benchmark"

    public_gate: PublicGate | None = None
    accuracy: Accuracy | None = None
    sampling: Sampling | None = None
    first_token: FirstTokenGate | None = None
    served: bool = False
    replay: ReplayTotals | None = None
    missed_floors: Annotated[tuple[FloorKey, ...], Meta(max_length=3 * MAX_SCENARIOS)] = ()
    noise_source: NoiseSource | None = None

    def ended_by(self, failure: Failure) -> Self:
        """Drop the figures of an earlier check that passed, or they would stand beside "failed"."""
        passed_before = self.public_gate is not None and self.public_gate.passed
        if passed_before and failure.gate in ("correctness", "fidelity"):
            return replace(self, failure=failure, accuracy=None, sampling=None)
        return replace(self, failure=failure)


class AnswersRecord(JobRecord, frozen=True, kw_only=True):
    """How many short answers there are. The answers themselves stay private."""

    SCHEMA = "answer-count"

    answer_count: Count = 0


class JudgeRecord(JobRecord, frozen=True, kw_only=True):
    """Counts, and nothing that the judge wrote. `model` is null if it was not asked."""

    SCHEMA = "judge"

    required: bool = False
    model: Label | None = None
    case_count: Count = 0
    verdict_count: Count = 0
    pass_count: Count = 0


JOB_RECORDS: dict[Job, type[JobRecord]] = {
    "setup": SetupRecord,
    "transform": TransformRecord,
    "benchmark": BenchmarkRecord,
    "answers": AnswersRecord,
    "judge": JudgeRecord,
}


class SessionRecord(Document, frozen=True, kw_only=True):
    """One fresh baseline worker and one fresh candidate worker on the same requests."""

    SCHEMA = "session"
    MAX_BYTES = 4 << 20

    index: Annotated[int, Meta(ge=0, le=999)]
    shard: Count
    schedule: Schedule
    first: Side
    digests: Digests
    machine: Machine
    baseline: WorkerRun
    candidate: WorkerRun
    settling: Settling | None = None

    def untraced(self) -> "SessionRecord":
        return replace(self, baseline=_untraced(self.baseline), candidate=_untraced(self.candidate))


def _untraced(run: WorkerRun) -> WorkerRun:
    return replace(run, requests=tuple(replace(request, trace=None) for request in run.requests))


def traces_fit(challenge: Challenge, plan: Plan) -> bool:
    """Say whether a run's files, and its artifact, have room for every chunk and token."""
    workload = challenge.workload
    chunks = math.ceil(workload.prompt_tokens / workload.chunk_tokens)
    rows_per_side = plan.prefills * (chunks + 8) + plan.decode_tokens
    size = 2 * rows_per_side * _TRACE_ROW_BYTES
    return size <= SessionRecord.MAX_BYTES and size * plan.sessions <= MAX_ARTIFACT_BYTES / 2


class MergedShard(Part, frozen=True, kw_only=True):
    index: ShardNumber
    run_attempt: Count
    machine: Machine


class MergeRecord(Document, frozen=True, kw_only=True):
    """The shards whose timings are here. The job records are those of the one in setup.json."""

    SCHEMA = "merge"

    shards: Annotated[tuple[MergedShard, ...], Meta(max_length=MAX_SHARDS)]
    executed: bool
    """Whether any attempt at any shard ran the candidate."""


@dataclass(frozen=True)
class Records:
    """Everything that a run has recorded so far."""

    setup: SetupRecord
    transform: TransformRecord | None = None
    benchmark: BenchmarkRecord | None = None
    answers: AnswersRecord | None = None
    judge: JudgeRecord | None = None
    sessions: tuple[SessionRecord, ...] = ()
    totals: tuple[Totals, ...] = ()
    merge: MergeRecord | None = None
    review: Review | None = None

    @property
    def documents(self) -> list[Document]:
        found = (*self.jobs.values(), *self.sessions, *self.totals, self.merge, self.review)
        return [document for document in found if document is not None]

    def figures(self, kind: type[F]) -> list[F]:
        """Return each shard's totals, if they are of this kind."""
        return [each.figures for each in self.totals if isinstance(each.figures, kind)]

    @property
    def failure(self) -> Failure | None:
        """The failure that a job recorded, if one did."""
        for record in self.jobs.values():
            if record and record.failure:
                return record.failure
        return None

    @property
    def machines(self) -> dict[int, Machine | None]:
        """By shard, for each one whose sessions belong here. A run in one piece is shard 0."""
        machines: dict[int, Machine | None] = {}
        if self.merge:
            for shard in self.merge.shards:
                machines[shard.index] = shard.machine
        own_shard = self.setup.shard.index if self.setup.shard else 0
        machines[own_shard] = self.setup.machine
        return machines

    def planned_sessions(self) -> dict[int, int]:
        """Return the shard of each session that belongs here, by the session's index."""
        shard = self.setup.shard
        machines = self.machines
        planned = {}
        for index in range(self.setup.plan.sessions):
            number = shard_of(index, shard.count) if shard else 0
            if number in machines:
                planned[index] = number
        return planned

    @property
    def jobs(self) -> dict[Job, JobRecord | None]:
        """Each job's record, in the order in which the jobs run."""
        return {job: getattr(self, job) for job in JOB_RECORDS}

    @property
    def hidden_data_given(self) -> bool:
        """Whether the candidate got hidden cases. They follow the public gate or health check."""
        if not self.setup.hidden or self.benchmark is None:
            return False
        gate = self.benchmark.public_gate
        return self.benchmark.served or (gate is not None and gate.passed)

    @property
    def publishes_only_totals(self) -> bool:
        return self.hidden_data_given and self.setup.scoring_version >= FIRST_WITH_TOTALS

    @property
    def figures_withheld(self) -> bool:
        """Whether a hidden run shows no figure at all, because it is unfinished or has no score."""
        return self.publishes_only_totals and not (self.totals or self.sessions)
