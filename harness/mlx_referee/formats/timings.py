"""A session's timings, and the estimates that are made from them."""

from typing import Annotated, Literal, NamedTuple

from msgspec import Meta

from mlx_referee.formats import scales
from mlx_referee.formats.load import MAX_RATES, LoadRun
from mlx_referee.formats.scenarios import MAX_SCENARIOS
from mlx_referee.formats.types import (
    Amount,
    Count,
    Name,
    Part,
    Positive,
    Seconds,
    Sha256,
    Side,
    TokenId,
)
from mlx_referee.stats import PairedEstimate, RatioEstimate, SessionEstimate

Schedule = Literal["interleaved", "exclusive"]
PREFILL = "prefill"
DECODE = "decode"
"""The names of the timed parts where tokens are fed. Elsewhere the parts are scenarios."""


class ChunkTiming(Part, frozen=True, kw_only=True):
    """One prefill chunk. `retained` counts the tokens that the runtime holds after it."""

    start: Count
    tokens: Count
    retained: Count
    seconds: Seconds


class TokenTiming(Part, frozen=True, kw_only=True):
    """One output token, and when it arrived on the worker's own clock."""

    index: Count
    id: TokenId
    seconds: Seconds


class Trace(Part, frozen=True, kw_only=True):
    case: Name
    output_sha256: Sha256
    chunks: tuple[ChunkTiming, ...]
    tokens: tuple[TokenTiming, ...]


class RequestTiming(Part, frozen=True, kw_only=True):
    """One timed request. The MLX figures are self-reported, and null for a runtime without MLX.

    A run that is too long for its files to hold a `trace` has none.
    `deferred_seconds` is what the first decode step took beyond an ordinary one.
    """

    prompt_tokens: Annotated[int, Meta(ge=1, le=131072)]
    output_tokens: Annotated[int, Meta(ge=1, le=8192)]
    prefill_seconds: Seconds
    first_token_seconds: Seconds
    decode_seconds: Seconds | None
    deferred_seconds: Amount = 0
    wall_seconds: Seconds
    mlx_active_gb: Amount | None
    mlx_peak_gb: Amount | None
    trace: Trace | None


class ScenarioRun(Part, frozen=True, kw_only=True):
    """One side's work on one scenario in a session. `seconds` is the whole of its time.

    `first_token_seconds` is the median over requests, and `reader_pace_seconds` the mean. The time
    between tokens is within a request. Older formats have no pace and no longest gap.
    """

    name: Name
    requests: Count
    output_tokens: Count
    seconds: Seconds
    first_token_seconds: Seconds
    between_tokens_p50_seconds: Amount
    between_tokens_p99_seconds: Seconds
    reader_pace_seconds: Seconds | None = None
    longest_gap_seconds: Amount | None = None
    peak_ram_gb: Amount


class SideFigures(Part, frozen=True, kw_only=True):
    """One side in one scenario. A figure is null if the records do not hold it.

    The longest gap and the memory are the most in any session, and the other times are medians.
    """

    tokens_per_second: Positive
    first_token_seconds: Amount
    between_tokens_p50_seconds: Amount | None = None
    between_tokens_p99_seconds: Amount | None = None
    reader_pace_seconds: Amount | None = None
    longest_gap_seconds: Amount | None = None
    peak_ram_gb: Amount | None = None


class Settling(Part, frozen=True, kw_only=True):
    """How long a session waited for the machine, and whether it was then still slow or hot."""

    waited_seconds: Amount
    slow: bool
    throttled: bool


class Counters(Part, frozen=True, kw_only=True):
    """What a runtime says about itself. These never move the score."""

    expert_bytes_read: Annotated[Amount | None, scales.BYTES] = None
    expert_read_seconds: Annotated[Amount | None, scales.SECONDS_OR_NONE] = None
    expert_cache_hits: Annotated[Amount | None, scales.EVENTS] = None
    expert_cache_misses: Annotated[Amount | None, scales.EVENTS] = None
    expert_cache_evictions: Annotated[Amount | None, scales.EVENTS] = None


class Stretch(NamedTuple):
    """So many tokens of a timed part, and the time that they took."""

    tokens: int
    seconds: float


class WorkerRun(Part, frozen=True, kw_only=True):
    """One side of a session. Its timed parts are in `requests` or in `scenarios`, by the driver.

    `counters` cover those, and not the load or the warm-up. So do the operating system's counts:
    `disk_bytes_read`, and `out_of_turn_seconds`, the processor time that was used while frozen and
    is already part of the times. Older comparisons have only `scenarios`.
    """

    load_seconds: Seconds | None
    warm_up_seconds: Seconds | None
    peak_ram_gb: Amount
    out_of_turn_seconds: Amount = 0
    disk_bytes_read: Amount | None = None
    counters: Counters
    requests: Annotated[tuple[RequestTiming, ...], Meta(max_length=64)]
    scenarios: Annotated[tuple[ScenarioRun, ...], Meta(max_length=MAX_SCENARIOS)] = ()

    @property
    def deferred_seconds(self) -> float:
        """The most prefill that a request put off into its decode."""
        return max(request.deferred_seconds for request in self.requests)

    def scenario(self, name: str) -> ScenarioRun:
        return next(scenario for scenario in self.scenarios if scenario.name == name)

    def part(self, name: str) -> list[Stretch]:
        """Return the time that was spent on a phase, request by request, or on a scenario."""
        if self.scenarios:
            scenario = self.scenario(name)
            return [Stretch(scenario.output_tokens, scenario.seconds)]
        if name == DECODE:
            return [
                Stretch(request.output_tokens - 1, request.decode_seconds)
                for request in self.requests
                if request.decode_seconds
            ]
        deferred = self.deferred_seconds  # it counts in every prefill, also those with no decode
        return [
            Stretch(request.prompt_tokens, request.prefill_seconds + deferred)
            for request in self.requests
        ]

    def seconds_in(self, name: str) -> float:
        return sum(stretch.seconds for stretch in self.part(name))

    def seconds_per_token(self, name: str) -> float:
        return self.seconds_in(name) / sum(stretch.tokens for stretch in self.part(name))


class FirstRequests(Part, frozen=True, kw_only=True):
    """How long each side's worker took over the first request after its load."""

    baseline_seconds: Seconds
    candidate_seconds: Seconds


class Session(Part, frozen=True, kw_only=True):
    """A fresh worker for each side, on the same work. `first` is the side that started."""

    first: Side
    schedule: Schedule
    baseline: WorkerRun
    candidate: WorkerRun
    settling: Settling | None = None
    first_requests: FirstRequests | None = None
    loads: Annotated[tuple[LoadRun, ...], Meta(max_length=MAX_RATES)] = ()

    @property
    def shard(self) -> int:
        """Only a contest's stored sessions can be from several machines."""
        return 0

    @property
    def timed_seconds(self) -> float:
        """How long either side was on the clock for a scenario."""
        scenarios = (*self.baseline.scenarios, *self.candidate.scenarios)
        return sum(run.seconds for run in scenarios) + sum(run.seconds for run in self.loads)


Change = Literal["faster", "slower", "unclear"]


class Bootstrap(Part, frozen=True, kw_only=True):
    """A `ratio_estimate` of tokens a second.

    A hidden run publishes no sessions. So it has no estimate for each side, and its ratio and
    interval are as the run reported them, and not `recomputed` from the records.
    """

    ratio: float
    ci95: tuple[float, float]
    current: SessionEstimate | None = None
    control: SessionEstimate | None = None
    estimator: str = RatioEstimate.estimator
    bootstrap_resamples: int = RatioEstimate.bootstrap_resamples
    recomputed: bool


class PhaseEstimates(Part, frozen=True, kw_only=True):
    """The paired speedup decides. The bootstrap, on tokens a second, is the published method.

    A hidden run has no session speedups, and if it was merged from shards, no bootstrap.
    """

    session_speedups: tuple[Positive, ...]
    paired: PairedEstimate
    bootstrap: Bootstrap | None
