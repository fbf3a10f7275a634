"""The part of compare.json about requests that arrive at random, while others run."""

from typing import Annotated, Literal

from msgspec import Meta

from mlx_referee.formats.types import Amount, Count, Fraction, Label, Part, Positive, Seconds

LOAD = "load"
MAX_RATES = 8
HIGHEST_RATE = 1000
MAX_SCHEDULED = 256
"""The most requests in one schedule."""

Rate = Annotated[float, Meta(ge=0.001, le=HIGHEST_RATE)]
"""Requests a second."""
_EachRequest = Annotated[tuple[Seconds, ...], Meta(min_length=1, max_length=MAX_SCHEDULED)]
_ModelText = Annotated[str, Meta(max_length=300)]

LoadVerdict = Literal["failed", "unclear", "already missed", "passed", "no limits"]
"""HEAD misses the limits in the first three. That is `unclear` if it may be noise, and `already
missed` if BASE misses them too."""


def load_name(rate: float) -> str:
    """Return the name of the scenario at this rate, which the check of its text has too."""
    return f"{LOAD}-{rate:g}"


class LoadLimits(Part, frozen=True, kw_only=True):
    """What one request may take. Null is no limit."""

    first_token_seconds: Seconds | None = None
    between_tokens_seconds: Seconds | None = None

    @property
    def are_set(self) -> bool:
        return bool(self.first_token_seconds or self.between_tokens_seconds)


class PlannedLoad(Part, frozen=True, kw_only=True):
    """The load that a model was to be put under. Its `rates` rise."""

    rates: Annotated[tuple[Rate, ...], Meta(max_length=MAX_RATES)] = ()
    prompt_tokens: Count
    reply_tokens: Count
    limits: LoadLimits
    base_capacity: Positive | None = None
    """The requests a second that BASE served, when several were sent at once."""
    skipped: Label | None = None


class Latencies(Part, frozen=True, kw_only=True):
    """One side on one schedule, with a figure for each request.

    The wait for a first token counts from when the request was due. The time between tokens is the
    request's mean. `seconds` is from when the first request was due to the last token of all.
    """

    seconds: Seconds
    first_token_seconds: _EachRequest
    between_tokens_seconds: _EachRequest


class LoadRun(Part, frozen=True, kw_only=True):
    """One schedule of arrivals, which each side ran whole."""

    rate: Rate
    baseline: Latencies
    candidate: Latencies

    @property
    def requests(self) -> int:
        return len(self.baseline.first_token_seconds)

    @property
    def seconds(self) -> float:
        return self.baseline.seconds + self.candidate.seconds


class LatencyRatio(Part, frozen=True, kw_only=True):
    """One percentile over all requests, in seconds. `ratio` is above 1 when HEAD's is longer."""

    latency: Literal["first token", "between tokens"]
    percentile: Count
    base: Amount
    head: Amount
    ratio: Positive
    ci95: tuple[Amount, Amount]


class SideUnderLoad(Part, frozen=True, kw_only=True):
    served_rate: Amount
    within_limits: Fraction | None
    """The share of its requests. It is null if there are no limits."""
    sustains: bool
    """Whether it keeps up with the rate, and keeps the limits."""


class LoadResult(Part, frozen=True, kw_only=True):
    """One model at one rate. The intervals are widened for the number of all such ratios."""

    model: _ModelText
    rate: Rate
    requests: Count
    latencies: Annotated[tuple[LatencyRatio, ...], Meta(max_length=4)]
    """The median of each latency, and its tail if there are enough requests."""
    base: SideUnderLoad
    head: SideUnderLoad
    verdict: LoadVerdict


class SustainedRates(Part, frozen=True, kw_only=True):
    """The highest of several rates up to which a side sustains them all. Null is none of them."""

    model: _ModelText
    base: Rate | None
    head: Rate | None
