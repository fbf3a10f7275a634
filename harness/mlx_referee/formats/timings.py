"""One side's timings in a session, and the estimates that are made from them."""

from typing import Annotated, Literal

from msgspec import Meta

from mlx_referee.formats import scales
from mlx_referee.formats.scenarios import MAX_SCENARIOS
from mlx_referee.formats.types import Amount, Count, Name, Part, Positive, Seconds, Sha256, TokenId
from mlx_referee.stats import PairedEstimate, RatioEstimate, SessionEstimate

Schedule = Literal["interleaved", "exclusive"]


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


class WorkerRun(Part, frozen=True, kw_only=True):
    """One side of a session. `counters` cover the timed requests, not load or warm-up.

    So do the operating system's counts: `disk_bytes_read`, and `out_of_turn_seconds`, the processor
    time that was used while frozen and is already part of the requests' times. The speed
    track fills in `requests`, and the generate track `scenarios`.
    """

    load_seconds: Seconds
    warm_up_seconds: Seconds
    peak_ram_gb: Amount
    out_of_turn_seconds: Amount = 0
    disk_bytes_read: Amount | None = None
    counters: Counters
    requests: Annotated[tuple[RequestTiming, ...], Meta(max_length=64)]
    scenarios: Annotated[tuple[ScenarioRun, ...], Meta(max_length=MAX_SCENARIOS)] = ()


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
