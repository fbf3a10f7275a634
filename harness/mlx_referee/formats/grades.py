"""The parts of compare.json that say how far HEAD is from BASE, and what its options did."""

from typing import Annotated

from msgspec import Meta

from mlx_referee.formats.types import Amount, Count, Name, Part, Side

LEAST_GRADED_TEXTS = 8
MOST_GRADED_TEXTS = 256
LEAST_GRADED_TOKENS = 2000
LEAST_SEEN_TOKENS = 1000
"""For a grade from top tokens. A server that takes only text cannot be given every prompt."""
MOST_TOP_TOKENS = 256
POSITION_RANGES = 8
MAX_OPTIONS = 16
"""For each side."""

TopTokens = Annotated[int, Meta(ge=1, le=MOST_TOP_TOKENS)]


class TextGrade(Part, frozen=True, kw_only=True):
    """One text. `kl` and the losses are means over its graded tokens, in nats."""

    tokens: Annotated[int, Meta(ge=1, le=1_000_000)]
    kl: Amount
    agreeing: Count
    """At how many tokens both sides put the same token first."""
    base_loss: Amount
    head_loss: Amount


class PositionGrade(Part, frozen=True, kw_only=True):
    """The mean KL divergence of all texts' tokens from position `first` to `last`."""

    first: Count
    last: Count
    kl: Amount


class Grade(Part, frozen=True, kw_only=True):
    """HEAD's decoding beside BASE's model in float32. The sizes are those of the checkpoints.

    With `top_tokens`, a side was a server, and it is an estimate from so many of the best tokens.
    """

    texts: Annotated[
        tuple[TextGrade, ...], Meta(min_length=LEAST_GRADED_TEXTS, max_length=MOST_GRADED_TEXTS)
    ]
    kl_p99: Amount
    by_position: Annotated[
        tuple[PositionGrade, ...], Meta(min_length=1, max_length=POSITION_RANGES)
    ]
    base_bytes: Count
    head_bytes: Count
    top_tokens: TopTokens | None = None


class OptionUse(Part, frozen=True, kw_only=True):
    """One option of one side. `had_effect` is null if that could not be seen."""

    side: Side
    name: Name
    had_effect: bool | None
    tokens: Count
    """The length of the request that it was tried on."""


class DraftCount(Part, frozen=True, kw_only=True):
    """How a side's speculation fared on greedy text."""

    side: Side
    drafted: Count
    accepted: Count
    written: Count
