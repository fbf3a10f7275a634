"""score.json: the verdict, in the shape that the mlxfast challenge's tools read."""

from dataclasses import dataclass
from typing import Any, Literal

from mlx_referee.formats.identity import Digests, Machine, ToolchainVersions
from mlx_referee.formats.records import (
    Accuracy,
    Failure,
    NoiseSource,
    Records,
    Sampling,
    ScoringVersion,
)
from mlx_referee.formats.timings import Change, PhaseEstimates, Schedule, SideFigures
from mlx_referee.formats.types import (
    Amount,
    Commit,
    Count,
    Document,
    Fraction,
    Label,
    Mode,
    Name,
    Outcome,
    Part,
    Positive,
    Sha256,
    Status,
    Timestamp,
    TrackName,
)
from mlx_referee.formats.versions import SCORING_VERSION

LOOSENED = (
    "A GPU made the golden, so this CPU run had the GPU's wider tolerance. The organiser should"
    " run `referee upgrade`, or remake the golden on a CPU."
)
Hold = Literal["implausible", "awaiting_review"]


class Metrics(Part, frozen=True, kw_only=True, tag_field="track"):
    """What every track reports."""

    peak_ram_gb: Amount | None = None
    commit: Commit | None = None
    timestamp: Timestamp
    harness_hash: Sha256 | None = None
    golden_hash: Sha256 | None = None


def provenance(records: Records) -> dict[str, Any]:
    """Return the shared metrics that say what was judged, and when."""
    setup = records.setup
    digests = setup.digests
    return {
        "commit": setup.commit,
        "timestamp": setup.timestamp,
        "harness_hash": digests.harness if digests else None,
        "golden_hash": (digests.bundle or digests.golden) if digests else None,
    }


class DraftMetrics(Metrics, frozen=True, kw_only=True, tag="draft"):
    """Null where not measured. `acceptance` has, for each draft position, its share of steps."""

    tau: Positive | None = None
    tau_ci95: tuple[Amount, Amount] | None = None
    tau_floor: Positive
    tau_ceiling: Positive
    acceptance: tuple[Amount, ...] | None = None
    conversation_count: Count | None = None
    token_count: Count | None = None
    step_count: Count | None = None
    failed_request_count: Count | None = None
    latency_p50_seconds: Amount | None = None
    latency_p95_seconds: Amount | None = None
    latency_max_seconds: Amount | None = None
    cpu_seconds_per_token: Amount | None = None


class FidelityMetrics(Accuracy, frozen=True, kw_only=True):
    """`loosened` says that a CPU run had the GPU's tolerance, because a GPU made its golden."""

    rule: Literal["budget", "tolerance"]
    loosened: bool
    lengths_checked: Count
    lengths_skipped: Count


class RuntimeMetrics(Metrics, frozen=True, kw_only=True):
    """What the gates found out about a runtime, on either track that times one."""

    passed_correctness: bool | None = None
    checked_steps: Count | None = None
    case_count: Count | None = None
    gpqa_ttft_passed: bool | None = None
    gpqa_ttft_pass_count: Count | None = None
    gpqa_ttft_case_count: Count | None = None
    gpqa_ttft_seconds: Amount | None = None
    gpqa_ttft_p50_seconds: Amount | None = None
    gpqa_ttft_max_seconds: Amount | None = None
    semantic_gpqa_passed: bool | None = None
    semantic_gpqa_pass_count: Count | None = None
    semantic_gpqa_case_count: Count | None = None
    semantic_gpqa_model: Label | None = None
    weights_hash: Sha256 | None = None
    fidelity: FidelityMetrics | None = None


class SpeedMetrics(RuntimeMetrics, frozen=True, kw_only=True, tag="speed"):
    """Null where not measured. The expert figures and the bandwidth are self-reported."""

    decode_seconds_per_token: Positive | None = None
    prefill_seconds_per_token: Positive | None = None
    baseline_decode_seconds_per_token: Positive | None = None
    baseline_prefill_seconds_per_token: Positive | None = None
    decode_speedup: Positive | None = None
    prefill_speedup: Positive | None = None
    decode_speedup_floor: Amount
    prefill_speedup_floor: Amount
    passed_decode_speedup_floor: bool | None = None
    passed_prefill_speedup_floor: bool | None = None
    expert_bytes_read: Amount | None = None
    expert_read_seconds: Amount | None = None
    expert_cache_hits: Amount | None = None
    expert_cache_misses: Amount | None = None
    expert_cache_evictions: Amount | None = None
    expert_hit_rate: Amount | None = None
    bandwidth_gb_per_token: Amount | None = None
    disk_bytes_read: Amount | None = None
    deferred_prefill_seconds: Amount | None = None


class Speedup(Part, frozen=True, kw_only=True):
    """The baseline's time over the candidate's. `passed_floor` is null if no floor was applied.

    A hidden run on one machine publishes no interval for a latency.
    """

    ratio: Positive
    ci95: tuple[Amount, Amount] | None
    floor: Amount
    passed_floor: bool | None


class ScenarioMetrics(Part, frozen=True, kw_only=True):
    """`weight` is the scenario's share of the score.

    `between_tokens` is of the reader's pace, or before scoring version 3, of the 99th percentile.
    """

    name: Name
    weight: Fraction
    speedup: Speedup
    first_token: Speedup
    between_tokens: Speedup
    baseline: SideFigures
    candidate: SideFigures


class GenerateMetrics(RuntimeMetrics, frozen=True, kw_only=True, tag="generate"):
    """Null or empty where not measured."""

    scenarios: tuple[ScenarioMetrics, ...] = ()
    sampling: Sampling | None = None


AnyMetrics = SpeedMetrics | DraftMetrics | GenerateMetrics


class Estimates(Part, frozen=True, kw_only=True):
    """`too_noisy` says that the score's interval is wider than an official run's may be.

    A session is unsettled if the machine was still slow or hot when the wait for it ended. Only the
    speed track has the two phases.
    """

    sessions: Count
    machines: Count
    schedule: Schedule
    too_noisy: bool
    waited_seconds: Amount = 0
    unsettled_sessions: Count = 0
    decode: PhaseEstimates | None = None
    prefill: PhaseEstimates | None = None

    @property
    def phases(self) -> dict[str, PhaseEstimates]:
        both = {"decode": self.decode, "prefill": self.prefill}
        return {name: phase for name, phase in both.items() if phase}


class Noise(Part, frozen=True, kw_only=True):
    """Why a run was too noisy. The widths are half the score's interval, as a share of the score.

    `source` is the side whose own times varied far more, or "machine" if neither's did. A hidden
    run withholds its `half_width`.
    """

    half_width: Amount | None
    max_half_width: Amount
    source: NoiseSource


class Gates(Part, frozen=True, kw_only=True):
    correctness: Outcome = "skipped"
    fidelity: Outcome = "skipped"
    first_token: Outcome = "skipped"
    short_answers: Outcome = "skipped"
    semantic: Outcome = "skipped"
    review: Outcome = "skipped"


def outcome_of(passed: bool | None) -> Outcome:
    if passed is None:
        return "skipped"
    return "passed" if passed else "failed"


def passed_of(outcome: Outcome) -> bool | None:
    return None if outcome == "skipped" else outcome == "passed"


class HeadToHead(Part, frozen=True, kw_only=True):
    """The candidate over the submission with the digest `rival`, measured in one run."""

    rival: Sha256
    ratio: Positive
    ci95: tuple[Amount, Amount]


class Score(Document, frozen=True, kw_only=True):
    """The verdict on one submission. `decide` derives it from the run's records.

    `counts_as_attempt` is true for an official run that executed the candidate, however it ended,
    unless a rival failed or the noise was not the candidate's.
    """

    SCHEMA = "score"

    scoring_version: ScoringVersion = SCORING_VERSION
    passed: bool
    score: Amount | None
    score_ci95: tuple[Amount, Amount] | None
    status: Status
    change: Change | None
    track: TrackName
    mode: Mode
    challenge: Name
    failure: Failure | None
    hold: Hold | None
    counts_as_attempt: bool
    noise: Noise | None = None
    runner: Label
    head_to_head: HeadToHead | None
    gates: Gates
    metrics: AnyMetrics
    estimates: Estimates | None
    digests: Digests | None
    machine: Machine | None
    toolchains: ToolchainVersions = ()

    @property
    def failed_on_hidden_data(self) -> bool:
        """Whether it failed after the public gate. Up to there, every failure has a detail."""
        failure = self.failure
        if failure is None or self.status != "failed":
            return False
        if self.digests is None or not self.digests.bundle:
            return False
        if failure.job in ("setup", "transform"):
            return False
        return failure.gate == "floor" or (failure.detail is None and failure.gate != "review")


@dataclass(frozen=True)
class Row:
    """One line of a summary, for a terminal or a page."""

    name: str
    result: str
    outcome: Outcome | None = None
