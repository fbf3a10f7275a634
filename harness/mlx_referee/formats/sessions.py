"""A timed session's record, and how much of a hidden one may be published."""

from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import asdict, replace

from mlx_referee.formats.identity import Digests, Machine
from mlx_referee.formats.types import (
    Amount,
    Count,
    Document,
    Name,
    Part,
    Seconds,
    Sha256,
    Side,
    TokenId,
)
from mlx_referee.stats import significant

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
