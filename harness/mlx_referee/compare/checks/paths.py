"""Holds a way of generating to the side's own plain pass, in float32."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Generic, Self

from mlx_referee.compare.checks.agreement import (
    TokenError,
    errors_against,
    exact_limit,
    first_difference,
)
from mlx_referee.compare.checks.case import CheckCase, Seen, SideReading
from mlx_referee.compare.checks.checked_side import CheckedSide
from mlx_referee.compare.checks.exchanges import Exchange
from mlx_referee.measure.drivers.completions.client import Reply

Replies = Mapping[str, Reply]


@dataclass(frozen=True, kw_only=True, eq=False)
class ExchangeCase(CheckCase[Seen], Generic[Seen]):
    exchange: Exchange
    has_ties: bool = False
    """Whether rounding alone can change much, as when it picks another expert."""

    def describe(self) -> str:
        return self.exchange.describe()

    def repeats(self) -> Iterator[Self]:
        others = self.exchange.with_other_tokens() if self.has_ties else ()
        return (replace(self, exchange=exchange) for exchange in others)

    def smaller(self) -> Iterator[Self]:
        return (replace(self, exchange=exchange) for exchange in self.exchange.smaller())

    def tokens(self) -> tuple[int, int]:
        asks = self.exchange.asks
        in_plain_passes = sum(self.exchange.lengths().values())
        return sum(ask.tokens for ask in asks) + in_plain_passes, sum(ask.writes for ask in asks)

    @property
    def limit(self) -> float:
        return exact_limit(max(self.exchange.lengths().values()))


@dataclass(frozen=True)
class CheckedReplies:
    replies: Replies
    errors: list[TokenError]


def run_and_check(exchange: Exchange, side: CheckedSide, case: CheckCase[Seen]) -> CheckedReplies:
    return check_replies(exchange.run(side, case.subject), side, case)


def check_replies(replies: Replies, side: CheckedSide, case: CheckCase[Seen]) -> CheckedReplies:
    normalised = side.traits(case.subject).normalises
    return CheckedReplies(
        replies, errors_against(side, case.subject, replies, normalised=normalised)
    )


class PathCase(ExchangeCase[CheckedReplies]):
    CAN_BE_ACCEPTED = False

    def observe(self, side: CheckedSide) -> CheckedReplies:
        return run_and_check(self.exchange, side, self)

    def read(
        self, seen: CheckedReplies, base: CheckedReplies | None, head: CheckedReplies | None
    ) -> SideReading:
        if fault := length_fault(seen.replies):
            return SideReading(right=False, account=fault)
        worst = max((each.error for each in seen.errors), default=0.0)
        over = [each for each in seen.errors if each.error > self.limit]
        account = over[0].describe() if over else "agrees with its plain pass"
        return SideReading(right=not over, account=account, error=worst, limit=self.limit)

    def difference(self, base: CheckedReplies, head: CheckedReplies) -> str:
        return first_difference(base.replies, head.replies, self.limit)


class UnansweredCase(ExchangeCase[Replies]):
    """A setup that is meant to change the result, such as a cache that forgets."""

    def observe(self, side: CheckedSide) -> Replies:
        return self.exchange.run(side, self.subject)

    def read(self, seen: Replies, base: Replies | None, head: Replies | None) -> SideReading:
        fault = length_fault(seen)
        return SideReading(right=False if fault else None, account=fault or "does it")

    def difference(self, base: Replies, head: Replies) -> str:
        return first_difference(base, head, self.limit)


def length_fault(replies: Replies) -> str:
    for name, reply in replies.items():
        if reply.request.withdrawn_at:  # how far it had got is the engine's choice
            continue
        wanted = reply.request.leaves_after or reply.request.max_tokens
        if len(reply.pieces) != wanted:
            return f"writes {len(reply.pieces)} tokens for {name}, and not {wanted}"
    return ""
