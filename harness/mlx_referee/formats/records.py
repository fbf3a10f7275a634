"""The records that jobs write. Each job writes its own and edits no other."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import asdict, replace

from mlx_referee.errors import Code
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.review import Review
from mlx_referee.formats.text import MAX_DETAIL_CHARACTERS
from mlx_referee.formats.types import (
    Amount,
    Commit,
    Count,
    Device,
    Document,
    Label,
    Mode,
    Name,
    Part,
    Seconds,
    Sha256,
    Side,
    Timestamp,
    TokenId,
)
from mlx_referee.stats import PairSums, significant

MAX_SHARDS = 256

Job = Literal["setup", "transform", "benchmark", "answers", "judge", "validate"]
Gate = Literal["correctness", "fidelity", "first_token", "semantic", "floor", "review"]
Outcome = Literal["passed", "failed", "skipped"]
Schedule = Literal["interleaved", "exclusive"]


class Failure(Part, frozen=True, kw_only=True):
    """`detail` is neutralised text, and is null once a submission has been given hidden data."""

    code: Code
    job: Job
    gate: Gate | None = None
    detail: Annotated[str, Meta(max_length=MAX_DETAIL_CHARACTERS)] | None = None


class Versions(Part, frozen=True, kw_only=True):
    referee: Label
    python: Label
    mlx: Label
    mlx_lm: Label
    numpy: Label


class Machine(Part, frozen=True, kw_only=True):
    """What the workers ran on. `compile` is false where no C++ compiler backs mx.compile."""

    system: Label
    processor: Label
    cores: Count
    memory_gb: Amount
    device: Device
    device_name: Label
    blas: Label
    blas_tuned: bool
    threads: Count
    compile: bool
    sandbox: Name
    freezer: Literal["cgroup", "signals"]
    versions: Versions


class Digests(Part, frozen=True, kw_only=True):
    """What exactly was judged, by what, and against what. A `rival` takes the baseline's side."""

    challenge: Sha256
    harness: Sha256
    model: Sha256
    golden: Sha256
    questions: Sha256 | None
    bundle: Sha256 | None
    baseline: Sha256
    submission: Sha256
    rival: Sha256 | None = None


ShardNumber = Annotated[int, Meta(ge=1, le=MAX_SHARDS)]


class Shard(Part, frozen=True, kw_only=True):
    """One machine's share of a run. `run` and `attempt` are the workflow's, where there is one."""

    index: ShardNumber
    count: ShardNumber
    run: Label = ""
    attempt: Count = 1


def shard_of(session: int, count: int) -> int:
    return session % count + 1


class JobRecord(Document, frozen=True, kw_only=True):
    failure: Failure | None = None


class SetupRecord(JobRecord, frozen=True, kw_only=True):
    """The rules in force, the inputs and the machine."""

    SCHEMA = "setup"

    mode: Mode
    hidden: bool = False
    semantic_required: bool = False
    question_count: Count = 0
    timestamp: Timestamp
    runner: Label = ""
    shard: Shard | None = None
    challenge: Challenge
    commit: Commit | None = None
    digests: Digests | None = None
    machine: Machine | None = None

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
    """What the candidate got right on the public golden, before any failure."""

    passed: bool
    case_count: Count
    checked_steps: Count
    max_logit_error: Amount
    tolerance: Amount


class FirstTokenGate(Part, frozen=True, kw_only=True):
    """The questions' first tokens, and the candidate's time to them."""

    case_count: Count
    pass_count: Count
    mean_seconds: Amount
    p50_seconds: Amount
    max_seconds: Amount


class ReplayTotals(Part, frozen=True, kw_only=True):
    """Sums over conversations, so that a drafter cannot spell out more when there are more.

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
    """The hard gates, whose timings are in the session records; or a drafter's replay."""

    SCHEMA = "benchmark"

    public_gate: PublicGate | None = None
    first_token: FirstTokenGate | None = None
    served: bool = False
    replay: ReplayTotals | None = None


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


class Chunk(Part, frozen=True, kw_only=True):
    """One prefill chunk. `retained` counts the tokens that the runtime holds after it."""

    start: Count
    tokens: Count
    retained: Count
    seconds: Seconds


class Token(Part, frozen=True, kw_only=True):
    """One output token, and when it arrived on the worker's own clock."""

    index: Count
    id: TokenId
    seconds: Seconds


class Trace(Part, frozen=True, kw_only=True):
    case: Name
    output_sha256: Sha256
    chunks: tuple[Chunk, ...]
    tokens: tuple[Token, ...]


class Request(Part, frozen=True, kw_only=True):
    """One timed request. The MLX figures are self-reported. A hidden case has no `trace`.

    `deferred_seconds` is what the first decode step took beyond an ordinary one.
    """

    prompt_tokens: Annotated[int, Meta(ge=1, le=131072)]
    output_tokens: Annotated[int, Meta(ge=1, le=8192)]
    prefill_seconds: Seconds
    first_token_seconds: Seconds
    decode_seconds: Seconds | None
    deferred_seconds: Amount = 0
    wall_seconds: Seconds
    mlx_active_gb: Amount
    mlx_peak_gb: Amount
    trace: Trace | None


class Counters(Part, frozen=True, kw_only=True):
    """What a runtime says about itself. These never move the score."""

    expert_bytes_read: Amount | None = None
    expert_read_seconds: Amount | None = None
    expert_cache_hits: Amount | None = None
    expert_cache_misses: Amount | None = None
    expert_cache_evictions: Amount | None = None


class WorkerRun(Part, frozen=True, kw_only=True):
    """One side of a session. `counters` cover the timed requests, not load or warm-up.

    So do the operating system's counts: `disk_bytes_read`, and `out_of_turn_seconds`, the processor
    time that was used while frozen and is already part of the requests' times.
    """

    load_seconds: Seconds
    warm_up_seconds: Seconds
    peak_ram_gb: Amount
    out_of_turn_seconds: Amount = 0
    disk_bytes_read: Amount | None = None
    counters: Counters
    requests: Annotated[tuple[Request, ...], Meta(min_length=1, max_length=64)]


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


def for_the_public(session: SessionRecord) -> SessionRecord:
    """A hidden session with no traces, and rounded: a worker can spell a prompt in its timings."""

    def coarse(value: float) -> float:
        """A worker chooses some of these freely, and could use a tiny one's exponent."""
        return significant(value, 2) if value >= 1e-3 else 0.0

    def request(exact: Request, among: tuple[Request, ...]) -> Request:
        return replace(
            exact,
            prefill_seconds=significant(exact.prefill_seconds, 4),
            first_token_seconds=significant(exact.first_token_seconds, 4),
            decode_seconds=exact.decode_seconds and significant(exact.decode_seconds, 4),
            deferred_seconds=significant(exact.deferred_seconds, 2),
            wall_seconds=significant(exact.wall_seconds, 2),
            mlx_active_gb=coarse(max(other.mlx_active_gb for other in among)),
            mlx_peak_gb=coarse(max(other.mlx_peak_gb for other in among)),
            trace=None,
        )

    def run(exact: WorkerRun) -> WorkerRun:
        counters = {name: n and coarse(n) for name, n in asdict(exact.counters).items()}
        return WorkerRun(
            load_seconds=significant(exact.load_seconds, 2),
            warm_up_seconds=significant(exact.warm_up_seconds, 2),
            peak_ram_gb=coarse(exact.peak_ram_gb),
            out_of_turn_seconds=coarse(exact.out_of_turn_seconds),
            disk_bytes_read=exact.disk_bytes_read and coarse(exact.disk_bytes_read),
            counters=Counters(**counters),
            requests=tuple(request(each, exact.requests) for each in exact.requests),
        )

    return replace(session, baseline=run(session.baseline), candidate=run(session.candidate))


class MergedShard(Part, frozen=True, kw_only=True):
    index: ShardNumber
    attempt: Count
    machine: Machine


class MergeRecord(Document, frozen=True, kw_only=True):
    """The shards whose sessions are here. The job records are those of the one in setup.json."""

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
    merge: MergeRecord | None = None
    review: Review | None = None

    @property
    def machines(self) -> dict[int, Machine | None]:
        """By shard, for each one whose sessions belong here. A run in one piece is shard 0."""
        merged = {shard.index: shard.machine for shard in self.merge.shards} if self.merge else {}
        return {**merged, self.setup.shard.index if self.setup.shard else 0: self.setup.machine}

    def planned_sessions(self) -> dict[int, int]:
        """The shard of each session that belongs here, by the session's index."""
        shard, total = self.setup.shard, self.setup.challenge.plan(self.setup.mode).sessions
        shards = {index: shard_of(index, shard.count) if shard else 0 for index in range(total)}
        return {index: number for index, number in shards.items() if number in self.machines}

    @property
    def jobs(self) -> dict[Job, JobRecord | None]:
        """Each job's record, in the order in which the jobs run."""
        return {job: getattr(self, job) for job in JOB_RECORDS}

    @property
    def hidden_data_given(self) -> bool:
        """Hidden cases follow the public gate, or a drafter's health check. Before, it has none."""
        if not self.setup.hidden or self.benchmark is None:
            return False
        gate = self.benchmark.public_gate
        return self.benchmark.served or (gate is not None and gate.passed)
