"""Holds 16 bits, or a quantised cache, to float32. The yardstick is BASE's own rounding."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from statistics import median
from typing import Self

from mlx_referee.compare.checks.agreement import EXACT, distance_between
from mlx_referee.compare.checks.case import SideReading
from mlx_referee.compare.checks.checked_side import CheckedSide
from mlx_referee.compare.checks.exchanges import Ask, Exchange
from mlx_referee.compare.checks.paths import (
    CheckedReplies,
    ExchangeCase,
    check_replies,
    length_fault,
    run_and_check,
)
from mlx_referee.completions import DeclinedError, EngineSetup

ROOM = 2.0
"""HEAD's median error may be this many times the yardstick."""
GROWTH = 3.5
"""The yardstick is at most this many times BASE's error on a short request. More is a fault."""
LEAST_ROOM = 1.3
"""If BASE is just within the limit, HEAD may still be this many times as far off."""
NO_EFFECT = 1 / 6
"""A cache with less than this share of BASE's error has more bits than were asked for."""
_UNROUNDED = EXACT / 20
_SHORT = Ask("short", tokens=20, writes=32)


@dataclass(frozen=True)
class RoundedReplies:
    checked: CheckedReplies
    short_error: float
    """The error of the simplest request with the same rounding."""

    @property
    def error(self) -> float:
        return median_error(self.checked)


@dataclass(frozen=True, kw_only=True, eq=False)
class PrecisionCase(ExchangeCase[RoundedReplies]):
    """Its exchange is scripted, so both sides round the same tokens."""

    cap: float
    """The yardstick is never more than this."""
    picks_keys: bool = False
    """Whether a sparse index picks the keys. In a long request, rounding then picks others."""

    def observe(self, side: CheckedSide) -> RoundedReplies:
        short = self._short_exchange().run(side, self.subject)
        short_error = cache(lambda: median_error(check_replies(short, side, self)))
        if self.exchange.setup.kv_bits and short_error() <= _UNROUNDED:
            raise DeclinedError("quantising its cache has no effect")
        # Both run before either is checked, since a large model is loaded anew for each type.
        return RoundedReplies(run_and_check(self.exchange, side, self), short_error())

    def read(
        self, seen: RoundedReplies, base: RoundedReplies | None, head: RoundedReplies | None
    ) -> SideReading:
        if fault := length_fault(seen.checked.replies):
            return SideReading(right=False, account=fault)
        limit = self._allowed_error(base or seen)
        account = f"is {seen.error:.2g} from its plain pass in float32, at the median token"
        return SideReading(seen.error <= limit, account, error=seen.error, limit=limit)

    def difference(self, base: RoundedReplies, head: RoundedReplies) -> str:
        pairs = zip(base.checked.errors, head.checked.errors, strict=False)
        distance = median([distance_between(a.piece, b.piece) for a, b in pairs] or [0])
        if distance <= math.sqrt(2) * self._allowed_error(base):  # each side has its own rounding
            return ""
        return f"At the median token, their log-probabilities are {distance:.2g} apart."

    def smaller(self) -> Iterator[Self]:
        """Keep the replies' length, since the median of a few tokens says little."""
        writes = {ask.name: ask.writes for ask in self.exchange.asks}
        for case in super().smaller():
            if all(ask.writes == writes[ask.name] for ask in case.exchange.asks):
                yield case

    def tokens(self) -> tuple[int, int]:
        prefill, decode = super().tokens()
        return prefill + 2 * _SHORT.tokens + _SHORT.writes, decode + _SHORT.writes

    def _allowed_error(self, base: RoundedReplies) -> float:
        grown = self.cap if self.picks_keys else GROWTH * base.short_error
        limit = max(ROOM * min(base.error, grown, self.cap), EXACT)
        return max(limit, LEAST_ROOM * base.error) if base.error <= limit else limit

    def _short_exchange(self) -> Exchange:
        setup = self.exchange.setup
        rounding = EngineSetup(
            kv_bits=setup.kv_bits,
            kv_group_size=setup.kv_group_size,
            quantized_kv_start=0 if setup.kv_bits else None,
        )
        return replace(self.exchange, rounds=((_SHORT,),), setup=rounding)


class CoarseCacheCase(PrecisionCase):
    """With so few bits, it also shows where quantising begins, and whether it happens at all."""

    MUST_MATCH = True

    def difference(self, base: RoundedReplies, head: RoundedReplies) -> str:
        if _first_rounded(base) != _first_rounded(head):
            return (
                f"BASE writes {_first_rounded(base)} tokens before its cache is quantised, and"
                f" HEAD {_first_rounded(head)}."
            )
        if head.error < NO_EFFECT * min(base.error, self.cap) and base.error > EXACT:
            return "HEAD's error is so much smaller that its cache must have more bits."
        return "" if head.error <= ROOM * max(base.error, EXACT) else "HEAD's error is larger."


def median_error(checked: CheckedReplies) -> float:
    """Take the worst request's, since a fault may be in one row of a batch."""
    names = {each.request for each in checked.errors}
    by_request = [[each.error for each in checked.errors if each.request == name] for name in names]
    return max(map(median, by_request), default=0.0)


def _first_rounded(seen: RoundedReplies) -> int:
    errors = seen.checked.errors
    return next((each.position for each in errors if each.error > EXACT), len(errors))
