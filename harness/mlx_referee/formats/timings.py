"""One side's timings in a session, and how much of a hidden session's may be published."""

from collections.abc import Collection
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import asdict, replace

from mlx_referee.formats.scenarios import MAX_SCENARIOS
from mlx_referee.formats.types import Amount, Count, Name, Part, Positive, Seconds, Sha256, TokenId
from mlx_referee.stats import PairedEstimate, RatioEstimate, significant

Schedule = Literal["interleaved", "exclusive"]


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
    """One timed request. The MLX figures are self-reported, and null for a runtime without MLX.

    A hidden case has no `trace`, nor has a run too long for its files to hold one.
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

    `first_token_seconds` is the median over requests. The time between tokens is within a request.
    """

    name: Name
    requests: Count
    output_tokens: Count
    seconds: Seconds
    first_token_seconds: Seconds
    between_tokens_p50_seconds: Amount
    between_tokens_p99_seconds: Seconds
    peak_ram_gb: Amount

    def rounded(self, floored: bool) -> "ScenarioRun":
        """Round the figures.

        Where a floor rests on the latencies, two of them keep a third figure.
        """
        figures = 3 if floored else 2
        return replace(
            self,
            seconds=significant(self.seconds, 4),
            first_token_seconds=significant(self.first_token_seconds, figures),
            between_tokens_p50_seconds=significant(round(self.between_tokens_p50_seconds, 4), 2),
            between_tokens_p99_seconds=significant(self.between_tokens_p99_seconds, figures),
            peak_ram_gb=_coarse(self.peak_ram_gb),
        )


class SideFigures(Part, frozen=True, kw_only=True):
    """One side in one scenario: over sessions, the median of each latency and the top memory."""

    tokens_per_second: Positive
    first_token_seconds: Amount
    between_tokens_p50_seconds: Amount
    between_tokens_p99_seconds: Amount
    peak_ram_gb: Amount


class Settling(Part, frozen=True, kw_only=True):
    """How long a session waited for the machine, and whether it was then still slow or hot."""

    waited_seconds: Amount
    slow: bool
    throttled: bool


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
    time that was used while frozen and is already part of the requests' times. The speed
    track fills in `requests`, and the generate track `scenarios`.
    """

    load_seconds: Seconds
    warm_up_seconds: Seconds
    peak_ram_gb: Amount
    out_of_turn_seconds: Amount = 0
    disk_bytes_read: Amount | None = None
    counters: Counters
    requests: Annotated[tuple[Request, ...], Meta(max_length=64)]
    scenarios: Annotated[tuple[ScenarioRun, ...], Meta(max_length=MAX_SCENARIOS)] = ()

    def rounded(self, floored: Collection[str] = ()) -> "WorkerRun":
        """Drop the traces and round the rest, since a worker can spell a prompt in its timings."""
        uses_mlx = any(request.mlx_peak_gb is not None for request in self.requests)
        active = max((request.mlx_active_gb or 0 for request in self.requests), default=0)
        peak = max((request.mlx_peak_gb or 0 for request in self.requests), default=0)
        requests = [
            replace(
                exact,
                prefill_seconds=significant(exact.prefill_seconds, 4),
                first_token_seconds=significant(exact.first_token_seconds, 4),
                decode_seconds=exact.decode_seconds and significant(exact.decode_seconds, 4),
                deferred_seconds=significant(exact.deferred_seconds, 2),
                wall_seconds=significant(exact.wall_seconds, 2),
                mlx_active_gb=_coarse(active) if uses_mlx else None,
                mlx_peak_gb=_coarse(peak) if uses_mlx else None,
                trace=None,
            )
            for exact in self.requests
        ]
        counters = {name: n and _coarse(n) for name, n in asdict(self.counters).items()}
        return WorkerRun(
            load_seconds=significant(self.load_seconds, 2),
            warm_up_seconds=significant(self.warm_up_seconds, 2),
            peak_ram_gb=_coarse(self.peak_ram_gb),
            out_of_turn_seconds=_coarse(self.out_of_turn_seconds),
            disk_bytes_read=self.disk_bytes_read and _coarse(self.disk_bytes_read),
            counters=Counters(**counters),
            requests=tuple(requests),
            scenarios=tuple(each.rounded(each.name in floored) for each in self.scenarios),
        )


def _coarse(value: float) -> float:
    """Round to two figures, and a tiny value to zero: a worker could use its exponent."""
    return significant(value, 2) if value >= 1e-3 else 0.0


Change = Literal["faster", "slower", "unclear"]


class PhaseEstimates(Part, frozen=True, kw_only=True):
    """The paired speedup decides. The bootstrap, on tokens a second, is the published method."""

    session_speedups: tuple[Positive, ...]
    paired: PairedEstimate
    bootstrap: RatioEstimate
