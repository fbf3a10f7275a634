"""How far each of a request's replies lies from what it should be. Pure."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from mlx_referee.formats.golden import TOP_LOGITS

FloatType = Literal["float32", "float16", "bfloat16"]
ReplyMask = NDArray[np.bool_]
Decode = Callable[[Sequence[int]], str]


class ReplyError(NamedTuple):
    """One reply's errors. A driver leaves at 0 those that it cannot know."""

    top: float
    """The root mean square over the right top tokens, less the mean difference."""
    largest: float
    """The largest error in either top list, less that mean difference."""
    gap: float
    """How far the chosen token lies under the right one, at least."""
    unexplained: float
    """The part of that gap which the reply's own logits do not explain."""
    expected: int
    chosen: int
    tail: float = 0.0
    """The same as `top` over the whole vocabulary, from the sketches."""
    margin: float = 0.0
    """How far the reference's sample is ahead of its second choice."""


Errors = NDArray[np.void]
"""A row for each reply, with a column for each field of `ReplyError`."""
_COLUMNS = np.dtype(list(ReplyError.__annotations__.items()))


def as_errors(rows: Sequence[ReplyError]) -> Errors:
    return np.array(rows, _COLUMNS)


class CheckedRequest(Protocol):
    """What a diagnosis has to know of a request."""

    @property
    def prompt_length(self) -> int: ...

    def describe_place(self, position: int, decode: Decode) -> list[str]:
        """Say which reply came when the runtime held so many tokens, and show the text there."""

    def describe_gap(self, gap: float) -> str: ...


@dataclass(frozen=True, kw_only=True)
class RequestErrors:
    """One request on both sides, with an entry in each array for each reply."""

    name: str
    """Requests with the same name are repeats."""
    request: CheckedRequest
    baseline_request: CheckedRequest
    """It differs from `request` where each side writes its own text."""
    positions: NDArray[np.intp]
    """How many tokens the runtime held."""
    has_reference: ReplyMask
    """Whether the reference's reply is known. If not, the baseline's stands in for it."""
    candidate: Errors
    baseline: Errors
    """Zero where the baseline stands in."""

    @property
    def steps(self) -> NDArray[np.intp]:
        """0 for the reply to the whole prompt, and below 0 for a chunk before that."""
        return self.positions - self.request.prompt_length

    def of_the_baseline(self) -> "RequestErrors":
        """Put the baseline in the candidate's place, to judge it by the same rule."""
        return replace(self, request=self.baseline_request, candidate=self.baseline)


@dataclass(frozen=True)
class AllReplies:
    """Every reply of several requests, in order."""

    candidate: Errors
    baseline: Errors
    has_reference: ReplyMask
    positions: NDArray[np.intp]
    steps: NDArray[np.intp]

    @classmethod
    def of(cls, requests: Sequence[RequestErrors]) -> "AllReplies":
        return cls(
            candidate=np.concatenate([each.candidate for each in requests]),
            baseline=np.concatenate([each.baseline for each in requests]),
            has_reference=np.concatenate([each.has_reference for each in requests]),
            positions=np.concatenate([each.positions for each in requests]),
            steps=np.concatenate([each.steps for each in requests]),
        )

    def baseline_error(self, column: str) -> float:
        """Return the baseline's own root mean square error, where that is known."""
        return rms(self.baseline[column][self.has_reference])


@dataclass(frozen=True)
class TopErrors:
    """How a reply's best logits differ from the right ones.

    The reply's are first counted from the one that it gives for the right best token. Subtracted as
    they came, values that are large enough would swallow the right logits in rounding, and every
    difference would be the same.
    """

    reported: dict[int, float]
    """The reply's logits, best first, counted in that way."""
    differences: list[float]
    """For each of the right top tokens, the reported logit less the right one."""
    intruders: list[float]
    """The least such difference for each of the reply's top tokens that is not among them."""

    @classmethod
    def of(
        cls, right: Mapping[int, float], ids: Sequence[int], logits: Sequence[float]
    ) -> "TopErrors":
        # A token that one list lacks is known only to lie at or under that list's last logit.
        given = dict(zip(ids, logits, strict=True))
        origin = given.get(next(iter(right)), logits[-1])
        reported = {token: logit - origin for token, logit in given.items()}
        last_reported = reported[ids[-1]]
        last_right = min(right.values())
        return cls(
            reported=reported,
            differences=[reported.get(t, last_reported) - logit for t, logit in right.items()],
            intruders=[reported[t] - last_right for t in ids[:TOP_LOGITS] if t not in right],
        )

    @property
    def offset(self) -> float:
        return fmean(self.differences)

    @property
    def root_mean_square(self) -> float:
        return math.dist(self.differences, [self.offset] * TOP_LOGITS) / math.sqrt(TOP_LOGITS)

    @property
    def largest(self) -> float:
        offset = self.offset
        known = [abs(difference - offset) for difference in self.differences]
        at_least = [difference - offset for difference in self.intruders]
        return max(known + at_least)


def rms(values: NDArray[np.floating]) -> float:
    return math.sqrt(np.square(values).mean()) if len(values) else 0.0
