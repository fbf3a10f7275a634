"""Decides whether a candidate is still the same model: by an accuracy budget, or a tolerance.

Pure. docs/fidelity.md gives the reasons, and the measurements behind the constants.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from mlx_referee.errors import Code
from mlx_referee.formats.golden import Choice
from mlx_referee.measure.comparison import Compared, Errors, rms
from mlx_referee.measure.engine import Bench

STANDARD_ERRORS = 2.5
"""The allowance for sampling error in a mean."""
CAP = 3.0
"""In a mean, no reply counts for more than this many usual errors."""
TAIL_ROOM = 1.5
"""The budget for the whole vocabulary, over that for the top tokens."""
REQUEST_LIMIT, REPLY_LIMIT = 6.0, 20.0
"""In usual errors: the most for the mean of one request, and for any logit of one reply."""
GROUP_LIMIT, LEAST_GROUP = 2.5, 16
"""The same for the mean over one kind of reply, if there are enough of that kind."""
STAND_IN_ROOM = 2
"""Where the baseline stands in for the golden, both sides' errors can add up."""
REPLIES_A_FLIP, FLIP_LIMIT, FLIP_TAIL_LIMIT = 200, 6.0, 1.5
"""In a mixture of experts, one reply in so many may be this far off, as after a flipped expert."""
BROKEN_BASELINE = 1.0
"""A baseline with a larger mean error is not the golden's model, so it sets no budget."""


@dataclass(frozen=True)
class Fault:
    """`reply` counts through all the requests. It is None if no one reply is to blame."""

    code: Code
    reason: str
    reply: int | None = None


@dataclass(frozen=True)
class Verdict:
    error: float
    baseline_error: float
    allowed_error: float
    largest_error: float
    logit_limit: float
    """The most that any one logit may be off."""
    fault: Fault | None


class FidelityRule(Protocol):
    @property
    def seed(self) -> str:
        """The seed for the sketches of every reply that this rule will judge."""

    def judge(self, requests: Sequence[Compared]) -> Verdict:
        """Judge the replies. At least one of the requests must be a golden's case."""


def is_mixture(bench: Bench) -> bool:
    names = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
    return (bench.model_setting(*names) or 0) > 1


def near_ties(choice: Choice, limit: float) -> list[int]:
    """Return the tokens that could lead if every logit moved by `limit`, best first."""
    bar = choice.top_logits[0] - 2 * limit
    return [t for t, logit in zip(choice.top_ids, choice.top_logits, strict=True) if logit >= bar]


@dataclass(frozen=True)
class Tolerance:
    """Holds every top logit to a fixed distance from the golden's."""

    seed: str
    tolerance: float

    def judge(self, requests: Sequence[Compared]) -> Verdict:
        candidate, baseline, in_golden = joined(requests)
        limits = np.where(in_golden, 1, STAND_IN_ROOM) * self.tolerance
        error, own = (side["absolute"][in_golden].max() for side in (candidate, baseline))
        fault = _first_over(baseline, "absolute", limits, self.tolerance)
        if fault is not None:
            fault = Fault(Code.BASELINE_FAILED, f"{fault.code}: {fault.reason}")
        fault = fault or _first_over(candidate, "absolute", limits, self.tolerance)
        return Verdict(
            float(error), float(own), self.tolerance, float(error), self.tolerance, fault
        )


@dataclass(frozen=True)
class Allowed:
    """The errors of a lower precision that the organiser allows."""

    error: float = 0.0
    tail_error: float = 0.0


@dataclass(frozen=True)
class Budget:
    """Holds the mean error to `budget` times the baseline's own on the same steps, or to `floor`.

    `arithmetic` is allowed in place of the baseline's own rounding, and `extras` on top of that.
    """

    seed: str
    budget: float
    floor: float
    mixture: bool = False
    arithmetic: Allowed = Allowed()
    extras: Sequence[Allowed] = ()

    def judge(self, requests: Sequence[Compared]) -> Verdict:
        candidate, baseline, in_golden = joined(requests)
        baseline = baseline[in_golden]
        top = self.usual(baseline["top"])
        tail = self.usual(baseline["tail"], "tail_error")
        limit, tail_limit = REPLY_LIMIT * top, TAIL_ROOM * REPLY_LIMIT * tail / 2
        if self.mixture:
            candidate = _without_flips(candidate, limit)

        # A run on public cases repeats them, and a repeat is no new evidence.
        distinct = sum({c.request.name: int(c.in_golden.sum()) for c in requests}.values())
        error, own, allowed = self._mean(
            candidate["top"][in_golden], baseline["top"], top, distinct
        )
        tail_error, _, tail_allowed = self._mean(
            candidate["tail"][in_golden], baseline["tail"], tail, distinct
        )
        limits = np.where(in_golden, 1, STAND_IN_ROOM) * limit
        fault = _first_over(candidate, "largest", limits, tail_limit)
        fault = fault or _worst_request(requests, candidate, top, TAIL_ROOM * tail)
        fault = fault or _worst_group(requests, candidate["top"], top)
        if (broken := max(rms(baseline["top"]), rms(baseline["tail"]))) > BROKEN_BASELINE:
            fault = Fault(Code.BASELINE_FAILED, f"Its own logit error is {broken:.2g}.")
        elif fault is not None:
            error = rms(candidate["top"][in_golden])  # the cap would understate it
        elif error > allowed:
            reason = f"The mean logit error is {error:.3g}, and the budget allows {allowed:.3g}."
            fault = Fault(Code.LOGIT_DRIFT, reason)
        elif tail_error > TAIL_ROOM * tail_allowed:
            figures = f"{tail_error:.3g}, and the budget allows {TAIL_ROOM * tail_allowed:.3g}"
            fault = Fault(Code.LOGIT_DRIFT, f"Over the whole vocabulary the error is {figures}.")
        return Verdict(
            error, own, allowed, float(candidate["largest"][in_golden].max()), limit, fault
        )

    def usual(self, own: NDArray[np.float64], kind: str = "error") -> float:
        """Return the error that rounding and the allowances explain, and at least the floor."""
        rounding = max(rms(own), getattr(self.arithmetic, kind))
        return max(math.hypot(rounding, *(getattr(each, kind) for each in self.extras)), self.floor)

    def _mean(
        self, given: NDArray[np.float64], own: NDArray[np.float64], usual: float, steps: int
    ) -> tuple[float, float, float]:
        """Return both sides' capped mean errors, and the most that the candidate's may be.

        The sampling error is taken from the baseline alone, so a candidate cannot widen it.
        """
        given, capped = np.minimum(given, CAP * usual), np.minimum(own, CAP * usual)
        squares = np.square(capped)
        spread = max(squares.std() / squares.mean() if squares.any() else 0, _LEAST_SPREAD)
        room = self.budget * math.exp(STANDARD_ERRORS * spread / math.sqrt(2 * steps))
        level = rms(capped) if usual <= max(rms(own), self.floor) else usual
        return rms(given), rms(capped), max(room * level, self.floor)


_LEAST_SPREAD = math.sqrt(2 / 7)
"""That of the squares of seven normal errors, which is what eight less their mean are."""


def joined(requests: Sequence[Compared]) -> tuple[Errors, Errors, NDArray[np.bool_]]:
    return (
        np.concatenate([each.candidate for each in requests]),
        np.concatenate([each.baseline for each in requests]),
        np.concatenate([each.in_golden for each in requests]),
    )


def _first_over(
    errors: Errors, kind: str, limits: NDArray[np.float64], tail_limit: float
) -> Fault | None:
    wrong = errors["gap"] > 2 * limits
    over = np.flatnonzero(wrong | (errors[kind] > limits) | (errors["tail"] > tail_limit))
    if len(over) == 0:
        return None
    error, limit = errors[reply := int(over[0])], limits[over[0]]
    if error[kind] <= limit and not wrong[reply]:
        figures = f"{error['tail']:.3g}, and the limit is {tail_limit:.3g}"
        return Fault(Code.LOGIT_DRIFT, f"Over the whole vocabulary the error is {figures}.", reply)
    reason = f"A logit is off by {error[kind]:.3g}, and the limit is {limit:.3g}."
    return Fault(Code.WRONG_TOKEN if wrong[reply] else Code.LOGIT_DRIFT, reason, reply)


def _worst_request(
    requests: Sequence[Compared], errors: Errors, top: float, tail: float
) -> Fault | None:
    """Find a request that is off as a whole, which the mean over all of them could dilute."""
    start = 0
    for each in requests:
        own = errors[start : (end := start + len(each.positions))]
        room = REQUEST_LIMIT * (1 if each.in_golden.any() else STAND_IN_ROOM)
        for kind, usual in (("top", top), ("tail", tail)):
            if (error := rms(own[kind])) > room * usual:
                figures = f"{error:.3g}, and the limit is {room * usual:.3g}"
                reason = f"The mean error of this request is {figures}."
                return Fault(Code.LOGIT_DRIFT, reason, start + int(own[kind].argmax()))
        start = end
    return None


def _worst_group(
    requests: Sequence[Compared], errors: NDArray[np.float64], usual: float
) -> Fault | None:
    """Check two kinds of reply that a worker can recognise, and that the mean hardly counts."""
    groups = {
        "first tokens": np.concatenate([each.in_golden & (each.steps == 0) for each in requests]),
        "replies that no golden has": ~np.concatenate([each.in_golden for each in requests]),
    }
    for name, members in groups.items():
        error = rms(np.minimum(errors[members], STAND_IN_ROOM * CAP * usual))
        if members.sum() >= LEAST_GROUP and error > GROUP_LIMIT * usual:
            figures = f"{error:.3g}, and the limit is {GROUP_LIMIT * usual:.3g}"
            return Fault(Code.LOGIT_DRIFT, f"The mean error of the {name} is {figures}.")
    return None


def _without_flips(errors: Errors, limit: float) -> Errors:
    """Leave out the few largest errors, if a flipped expert could explain them.

    A flip moves logits, and the token follows those. It is no excuse for any other token.
    """
    kept = errors.copy()
    for reply in np.argsort(-errors["largest"])[: 1 + len(errors) // REPLIES_A_FLIP]:
        error = errors[reply]
        like_a_flip = (
            limit / 4 < error["largest"] <= FLIP_LIMIT and error["tail"] <= FLIP_TAIL_LIMIT
        )
        token_follows = error["gap"] <= FLIP_LIMIT and error["unexplained"] <= limit
        if like_a_flip and token_follows:
            for kind in ("top", "tail", "largest", "gap"):
                kept[kind][reply] = np.median(errors[kind])
    return kept
