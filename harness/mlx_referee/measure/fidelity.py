"""The accuracy budget, which decides whether a candidate is still the same model.

Pure. docs/fidelity.md gives the reasons, and the measurements behind the constants.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlx_referee.errors import Code, RunError
from mlx_referee.formats.golden import Choice
from mlx_referee.formats.settings import DEFAULT_BUDGET, DEFAULT_FLOOR
from mlx_referee.measure.accuracy import AllReplies, Errors, RequestErrors, rms
from mlx_referee.measure.bench import Bench

STANDARD_ERRORS = 2.5
"""The allowance for sampling error in a mean."""
CAP = 3.0
"""In a mean, no reply counts for more than this many usual errors."""
TAIL_ROOM = 1.5
"""The budget for the whole vocabulary, over that for the top tokens."""
PART_ROOM = 1.2
"""The budget for one part of the work, such as a scenario, over that for the whole."""
REQUEST_LIMIT = 6.0
"""In usual errors, the most for the mean of one request."""
REPLY_LIMIT = 20.0
"""The same for any logit of one reply."""
GROUP_LIMIT = 2.5
LEAST_GROUP = 16
"""The same for the mean over one kind of reply, if there are so many of that kind."""
STAND_IN_ROOM = 2
"""Where the baseline stands in for the reference, both sides' errors can add up."""
REPLIES_A_FLIP = 200
FLIP_LIMIT = 6.0
FLIP_TAIL_LIMIT = 1.5
"""In a mixture of experts, one reply in so many may be this far off, as after a flipped expert."""
BROKEN_BASELINE = 1.0
"""A baseline with a larger mean error is not the reference's model, so it sets no budget."""
_LEAST_SPREAD = math.sqrt(2 / 7)
"""That of the squares of seven normal errors, which is what eight less their mean are."""


@dataclass(frozen=True)
class Fault:
    """`reply` counts through all the requests. It is None if no one reply is to blame."""

    code: Code
    reason: str
    reply: int | None = None


@dataclass(frozen=True, kw_only=True)
class Verdict:
    error: float
    baseline_error: float
    allowed_error: float
    largest_error: float
    logit_limit: float
    """The most that any one logit may be off."""
    fault: Fault | None


class OtherTokens(NamedTuple):
    """A count of tokens that are not the reference's sample, and the sum of their gaps."""

    tokens: int
    gaps: float


@dataclass(frozen=True, kw_only=True)
class SamplingCheck:
    """How often each side wrote another token than the reference would have."""

    tokens: int
    candidate: OtherTokens
    baseline: OtherTokens
    allowed: OtherTokens


@dataclass(frozen=True)
class Judgement:
    """A verdict, with its fault in words for the side's author."""

    verdict: Verdict
    failure: RunError | None = None
    sampling: SamplingCheck | None = None
    """It is there if the sides chose their own tokens."""


@dataclass(frozen=True)
class Allowed:
    """The errors of a lower precision that the organiser allows."""

    top: float = 0.0
    tail: float = 0.0


class _Means(NamedTuple):
    """Each side's capped mean error, and the most that the candidate's may be."""

    candidate: float
    baseline: float
    allowed: float


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Holds the mean error to `budget` times the baseline's own on the same steps, or to `floor`.

    `arithmetic` is allowed in place of the baseline's own rounding, and `extras` on top of that.
    """

    budget: float = DEFAULT_BUDGET
    floor: float = DEFAULT_FLOOR
    mixture: bool = False
    arithmetic: Allowed = Allowed()
    extras: Sequence[Allowed] = ()

    def for_a_part(self) -> "Budget":
        return replace(self, budget=PART_ROOM * self.budget, floor=PART_ROOM * self.floor)

    def judge(self, requests: Sequence[RequestErrors]) -> Verdict:
        """Judge the replies. At least one of them must have the reference's beside it."""
        replies = AllReplies.of(requests)
        usual_top = self.usual_error(replies, "top")
        usual_tail = self.usual_error(replies, "tail")
        logit_limit = REPLY_LIMIT * usual_top
        if self.mixture:
            replies = replace(replies, candidate=_without_flips(replies.candidate, logit_limit))
        known = replies.candidate[replies.has_reference]

        # A run on public cases repeats them, and a repeat is no new evidence.
        steps_by_name = {each.name: int(each.has_reference.sum()) for each in requests}
        distinct_steps = sum(steps_by_name.values())
        top = self._means(replies, "top", distinct_steps)
        tail = self._means(replies, "tail", distinct_steps)

        error = top.candidate
        fault = (
            _first_bad_reply(replies, logit_limit, TAIL_ROOM * REPLY_LIMIT * usual_tail / 2)
            or _first_bad_request(requests, replies.candidate, usual_top, TAIL_ROOM * usual_tail)
            or _first_bad_group(replies, usual_top)
        )
        baseline_error = max(replies.baseline_error("top"), replies.baseline_error("tail"))
        if baseline_error > BROKEN_BASELINE:
            fault = Fault(Code.BASELINE_FAILED, f"Its own logit error is {baseline_error:.2g}.")
        elif fault is not None:
            error = rms(known["top"])  # the cap would understate it
        else:
            fault = _over_budget(top, tail)
        return Verdict(
            error=error,
            baseline_error=top.baseline,
            allowed_error=top.allowed,
            largest_error=float(known["largest"].max()),
            logit_limit=logit_limit,
            fault=fault,
        )

    def usual_error(self, replies: AllReplies, column: str) -> float:
        """Return the error that rounding and the allowances explain, and at least the floor."""
        rounding = max(replies.baseline_error(column), getattr(self.arithmetic, column))
        extras = [getattr(each, column) for each in self.extras]
        return max(math.hypot(rounding, *extras), self.floor)

    def _means(self, replies: AllReplies, column: str, steps: int) -> _Means:
        """The sampling error is taken from the baseline alone, so a candidate cannot widen it."""
        usual = self.usual_error(replies, column)
        candidate = np.minimum(replies.candidate[column][replies.has_reference], CAP * usual)
        baseline = np.minimum(replies.baseline[column][replies.has_reference], CAP * usual)
        squares = np.square(baseline)
        spread = squares.std() / squares.mean() if squares.any() else 0
        sampling_error = max(spread, _LEAST_SPREAD) / math.sqrt(2 * steps)
        room = self.budget * math.exp(STANDARD_ERRORS * sampling_error)
        has_allowance = usual > max(replies.baseline_error(column), self.floor)
        level = usual if has_allowance else rms(baseline)
        return _Means(rms(candidate), rms(baseline), allowed=max(room * level, self.floor))


def is_mixture(bench: Bench) -> bool:
    names = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
    return (bench.model_setting(*names) or 0) > 1


def near_ties(choice: Choice, limit: float) -> list[int]:
    """Return the tokens that could lead if every logit moved by `limit`, best first."""
    bar = choice.top_logits[0] - 2 * limit
    return [t for t, logit in zip(choice.top_ids, choice.top_logits, strict=True) if logit >= bar]


def _over_budget(top: _Means, tail: _Means) -> Fault | None:
    if top.candidate > top.allowed:
        figures = f"{top.candidate:.3g}, and the budget allows {top.allowed:.3g}"
        return Fault(Code.LOGIT_DRIFT, f"The mean logit error is {figures}.")
    if tail.candidate > TAIL_ROOM * tail.allowed:
        figures = f"{tail.candidate:.3g}, and the budget allows {TAIL_ROOM * tail.allowed:.3g}"
        return Fault(Code.LOGIT_DRIFT, f"Over the whole vocabulary the error is {figures}.")
    return None


def _first_bad_reply(replies: AllReplies, logit_limit: float, tail_limit: float) -> Fault | None:
    errors = replies.candidate
    limits = np.where(replies.has_reference, 1, STAND_IN_ROOM) * logit_limit
    wrong_token = errors["gap"] > 2 * limits
    wrong_logit = errors["largest"] > limits
    bad = np.flatnonzero(wrong_token | wrong_logit | (errors["tail"] > tail_limit))
    if len(bad) == 0:
        return None
    reply = int(bad[0])
    error = errors[reply]
    if not (wrong_token[reply] or wrong_logit[reply]):
        figures = f"{error['tail']:.3g}, and the limit is {tail_limit:.3g}"
        return Fault(Code.LOGIT_DRIFT, f"Over the whole vocabulary the error is {figures}.", reply)
    reason = f"A logit is off by {error['largest']:.3g}, and the limit is {limits[reply]:.3g}."
    return Fault(Code.WRONG_TOKEN if wrong_token[reply] else Code.LOGIT_DRIFT, reason, reply)


def _first_bad_request(
    requests: Sequence[RequestErrors], errors: Errors, usual_top: float, usual_tail: float
) -> Fault | None:
    """Find a request that is off as a whole, which the mean over all of them could dilute."""
    start = 0
    for each in requests:
        end = start + len(each.positions)
        room = REQUEST_LIMIT * (1 if each.has_reference.any() else STAND_IN_ROOM)
        for column, usual in (("top", usual_top), ("tail", usual_tail)):
            own: NDArray[np.float64] = errors[column][start:end]
            if rms(own) > room * usual:
                figures = f"{rms(own):.3g}, and the limit is {room * usual:.3g}"
                reason = f"The mean error of this request is {figures}."
                return Fault(Code.LOGIT_DRIFT, reason, start + int(own.argmax()))
        start = end
    return None


def _first_bad_group(replies: AllReplies, usual: float) -> Fault | None:
    """Check two kinds of reply that a worker can recognise, and that the mean hardly counts."""
    groups = {
        "first tokens": replies.has_reference & (replies.steps == 0),
        "replies that no golden has": ~replies.has_reference,
    }
    for name, members in groups.items():
        error = rms(np.minimum(replies.candidate["top"][members], STAND_IN_ROOM * CAP * usual))
        if members.sum() >= LEAST_GROUP and error > GROUP_LIMIT * usual:
            figures = f"{error:.3g}, and the limit is {GROUP_LIMIT * usual:.3g}"
            return Fault(Code.LOGIT_DRIFT, f"The mean error of the {name} is {figures}.")
    return None


def _without_flips(errors: Errors, limit: float) -> Errors:
    """Leave out the few largest errors, if a flipped expert could explain them.

    A flip moves logits, and the token follows those. It is no excuse for any other token.
    """
    kept = errors.copy()
    most_flips = 1 + len(errors) // REPLIES_A_FLIP
    for reply in np.argsort(-errors["largest"])[:most_flips]:
        error = errors[reply]
        like_a_flip = (
            limit / 4 < error["largest"] <= FLIP_LIMIT and error["tail"] <= FLIP_TAIL_LIMIT
        )
        token_follows = error["gap"] <= FLIP_LIMIT and error["unexplained"] <= limit
        if like_a_flip and token_follows:
            for column in ("top", "tail", "largest", "gap"):
                kept[column][reply] = np.median(errors[column])
    return kept
