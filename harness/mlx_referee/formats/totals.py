"""totals-NNN.json: what a hidden run or shard publishes in the place of its sessions or its replay.

A worker can choose its own timings, and so spell hidden tokens in them. So there are few figures
here, their number does not grow with the run, and each lies on a scale. A figure without a scale
is fixed before the worker has a say.
"""

from typing import Annotated

from msgspec import Meta

from mlx_referee.formats import scales
from mlx_referee.formats.identity import MAX_SHARDS, Digests, Machine
from mlx_referee.formats.scenarios import MAX_SCENARIOS
from mlx_referee.formats.settings import MAX_SESSIONS
from mlx_referee.formats.timings import Counters, Schedule
from mlx_referee.formats.types import Amount, Count, Document, Fraction, Name, Part, Positive

PUBLISHED_POSITIONS = 16

Margin = Annotated[float, Meta(ge=0, le=600)]
"""Half of a 95% interval, in natural logarithms."""


class Figures(Part, frozen=True, kw_only=True, tag_field="track"):
    """What every track has. `margin` is the score's. A shard has no margins."""

    margin: Annotated[Margin | None, scales.SCORE_MARGIN]
    peak_ram_gb: Annotated[Amount, scales.GIGABYTES]


class Jitter(Part, frozen=True, kw_only=True):
    """How the sides' own times varied in a shard, so that a merged run can say whose noise it had.

    A time is weighted as the score is, and a spread is the standard deviation of its logarithm.
    """

    baseline_seconds: Annotated[Positive, scales.WEIGHTED_SECONDS]
    baseline_spread: Annotated[Amount, scales.SPREAD]
    candidate_spread: Annotated[Amount, scales.SPREAD]


class TimedFigures(Figures, frozen=True, kw_only=True):
    """What both timed tracks have. The wait and the unsettled sessions are rounded down."""

    sessions: Annotated[int, Meta(ge=1, le=MAX_SESSIONS)]
    schedule: Schedule
    requests: Count
    output_tokens: Count
    jitter: Jitter | None
    waited_seconds: Annotated[Amount, scales.AT_LEAST]
    unsettled_sessions: Annotated[Count, scales.AT_LEAST]


class BootstrapTotals(Part, frozen=True, kw_only=True):
    """The bootstrap's ratio over the paired speedup, and how far its interval reaches each way."""

    over_speedup: Annotated[Positive, scales.NEAR_ONE]
    margin_below: Annotated[Margin, scales.ROUGH_MARGIN]
    margin_above: Annotated[Margin, scales.ROUGH_MARGIN]


class PhaseTotals(Part, frozen=True, kw_only=True):
    speedup: Annotated[Positive, scales.SPEEDUP]
    margin: Annotated[Margin | None, scales.PHASE_MARGIN]
    baseline_tokens_per_second: Annotated[Positive, scales.PHASE_RATE]
    bootstrap: BootstrapTotals | None


class SpeedFigures(TimedFigures, frozen=True, kw_only=True, tag="speed"):
    """The counters, disk reads and deferred work are the candidate's, as means over sessions."""

    decode: PhaseTotals
    prefill: PhaseTotals
    counters: Counters
    disk_bytes_read: Annotated[Amount | None, scales.BYTES]
    deferred_seconds: Annotated[Amount, scales.SECONDS_OR_NONE]


class ScenarioTotals(Part, frozen=True, kw_only=True):
    name: Name
    speedup: Annotated[Positive, scales.SCENARIO_SPEEDUP]
    margin: Annotated[Margin | None, scales.ROUGH_MARGIN]
    first_token_speedup: Annotated[Positive, scales.LATENCY_SPEEDUP]
    reader_pace_speedup: Annotated[Positive, scales.LATENCY_SPEEDUP]
    baseline_tokens_per_second: Annotated[Positive, scales.SCENARIO_RATE]
    baseline_first_token_seconds: Annotated[Positive, scales.ROUGH_SECONDS]
    baseline_longest_gap_seconds: Annotated[Amount, scales.ROUGH_SECONDS]
    longest_gap_seconds: Annotated[Amount, scales.ROUGH_SECONDS]


class GenerateFigures(TimedFigures, frozen=True, kw_only=True, tag="generate"):
    scenarios: Annotated[tuple[ScenarioTotals, ...], Meta(max_length=MAX_SCENARIOS)]


class DraftFigures(Figures, frozen=True, kw_only=True, tag="draft"):
    """`margin` is tau's. `acceptance` has, for each of the first positions, its share of steps."""

    conversations: Count
    tokens: Count
    tau: Annotated[Positive, scales.SPEEDUP]
    over_rival: Annotated[Positive | None, scales.SPEEDUP]
    over_rival_margin: Annotated[Margin | None, scales.SCORE_MARGIN]
    acceptance: Annotated[tuple[Fraction, ...], Meta(max_length=PUBLISHED_POSITIONS), scales.SHARE]
    failed_requests: Annotated[Count, scales.TALLY]
    latency_p50_seconds: Annotated[Amount, scales.SECONDS]
    latency_p95_seconds: Annotated[Amount, scales.SECONDS]
    latency_max_seconds: Annotated[Amount, scales.SECONDS]
    cpu_seconds_per_token: Annotated[Amount, scales.CPU_SECONDS]


AnyFigures = SpeedFigures | GenerateFigures | DraftFigures


class Totals(Document, frozen=True, kw_only=True):
    """The figures of one machine's share of a hidden run. A run in one piece is shard 0."""

    SCHEMA = "totals"

    shard: Annotated[int, Meta(ge=0, le=MAX_SHARDS)]
    digests: Digests
    machine: Machine
    figures: AnyFigures
