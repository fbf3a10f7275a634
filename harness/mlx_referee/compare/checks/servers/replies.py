"""Holds greedy replies to BASE's, and each way of generating to the side's own plainest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Generic, Self

from msgspec import structs

from mlx_referee.compare.checks.case import Readings, Seen, SideReading
from mlx_referee.compare.checks.checked_side import CheckedSide, CheckedSides
from mlx_referee.compare.checks.memory import BYTES_A_REQUEST, Growth, MemoryCase
from mlx_referee.compare.checks.paths import ExchangeCase, Replies
from mlx_referee.compare.checks.servers.yardstick import (
    Pair,
    Rounding,
    logprob_error,
    parting_share,
)
from mlx_referee.completions import DeclinedError, EngineSetup

_MEMORY_ROOM = 1.25


@dataclass(frozen=True, kw_only=True)
class ReplyLimits:
    base: float
    """For BASE against itself, and for HEAD against BASE."""
    head: float
    """For HEAD against itself. It is BASE's unless HEAD has other weights or options."""
    by_text: bool = False
    share_a_setup: bool = True

    def error_of(self, pairs: Sequence[Pair]) -> float:
        """A side that has stopped giving log-probabilities is held to its tokens."""
        error = None if self.by_text else logprob_error(pairs)
        return parting_share(pairs) if error is None else error

    def describe(self, error: float, whom: str) -> str:
        if self.by_text:
            return f"parts from {whom} at {error:.0%} of its tokens"
        return f"gives log-probabilities that are {error:.2g} from {whom}"


def paired(one: Replies, other: Replies) -> list[Pair]:
    """Leave out a request that follows one in which they parted."""
    alike = [name for name in one if one[name].request.tokens == other[name].request.tokens]
    return [(one[name].pieces, other[name].pieces) for name in alike]


@dataclass(frozen=True, kw_only=True, eq=False)
class _RoundedCase(ExchangeCase[Seen], Generic[Seen]):
    """A fault has to show again on other text."""

    has_ties: bool = True

    def smaller(self) -> Iterator[Self]:
        """Keep every request and its reply's length, since a few tokens say little."""
        writes = [ask.writes for ask in self.exchange.asks]
        for case in super().smaller():
            if [ask.writes for ask in case.exchange.asks] == writes:
                yield case


@dataclass(frozen=True, kw_only=True, eq=False)
class SameRepliesCase(_RoundedCase[Replies]):
    """With nobody to say otherwise, BASE is right."""

    limits: ReplyLimits

    def observe(self, side: CheckedSide) -> Replies:
        return self.exchange.run(side, self.subject)

    def read(self, seen: Replies, base: Replies | None, head: Replies | None) -> SideReading:
        if base is None or base is head:
            return SideReading(right=None, account="runs it, and nothing says what is right")
        if seen is base:
            return SideReading(right=True, account=_opening(seen))
        return self._held_to(base, "BASE's", seen)

    def arbitrate(
        self, base: Replies | None, head: Replies | None, sides: CheckedSides
    ) -> Readings:
        if sides.reference is None:
            return super().arbitrate(base, head, sides)
        truth = self.observe(sides.reference)
        return Readings(
            base=self._held_to(truth, "the reference's", base) if base else None,
            head=self._held_to(truth, "the reference's", head) if head else None,
        )

    def difference(self, base: Replies, head: Replies) -> str:
        error = self.limits.error_of(paired(base, head))
        return f"They are {error:.2g} apart." if error > self.limits.base else ""

    def _held_to(self, truth: Replies, whose: str, seen: Replies) -> SideReading:
        error = self.limits.error_of(paired(truth, seen))
        account = f"{self.limits.describe(error, whose)}, and {_opening(seen)}"
        return SideReading(error <= self.limits.base, account, error, self.limits.base)


def _opening(replies: Replies) -> str:
    name, reply = next(iter(replies.items()))
    return f"goes on from {name} with {reply.text[:60]!r}"


@dataclass(frozen=True, kw_only=True, eq=False)
class PrefilledAnewCase(_RoundedCase[float]):
    """A side's decoding against its prefill of the same tokens. BASE's error is the yardstick."""

    base_rounding: Rounding
    head_rounding: Rounding
    share_a_setup: bool

    CAN_BE_ACCEPTED = False

    def describe(self) -> str:
        return f"{super().describe()}\nThen each position again, as a prompt of its own"

    def observe(self, side: CheckedSide) -> float:
        pairs = []
        for reply in self.exchange.run(side, self.subject).values():
            asked = reply.request
            requests = [
                structs.replace(
                    asked, tokens=asked.tokens + reply.tokens[:count], script=(token,), max_tokens=1
                )
                for count, token in enumerate(reply.tokens)
                if count
            ]
            # The longest goes first. A cache that cannot be skipped then holds only a prefill.
            anew = side.complete(self.subject, EngineSetup(), requests[::-1])[::-1]
            pairs.append((reply.pieces[1:], [each.pieces[0] for each in anew]))
        error = logprob_error(pairs)
        if error is None:
            raise DeclinedError("it gives no log-probabilities after a reply's first token")
        return error

    def read(self, seen: float, base: float | None, head: float | None) -> SideReading:
        return self._reading(seen, self.base_rounding.cap)

    def arbitrate(self, base: float | None, head: float | None, sides: CheckedSides) -> Readings:
        limit = self.head_rounding.cap
        if self.share_a_setup and base is not None and base <= self.base_rounding.cap:
            limit = self.base_rounding.limit(base)
        return Readings(
            base=None if base is None else self.read(base, base, head),
            head=None if head is None else self._reading(head, limit),
        )

    def difference(self, base: float, head: float) -> str:
        return "HEAD's error is far larger." if head > 2 * base else ""

    def _reading(self, error: float, limit: float) -> SideReading:
        account = f"decodes log-probabilities that are {error:.2g} from those of its prefill"
        return SideReading(error <= limit, account, error, limit)


@dataclass(frozen=True)
class _PathAndPlain:
    on_the_path: Replies
    plain: Replies


@dataclass(frozen=True, kw_only=True, eq=False)
class OwnPathCase(_RoundedCase[_PathAndPlain]):
    """A server's cache cannot always be emptied. So HEAD's path is held to BASE's as well."""

    limits: ReplyLimits

    CAN_BE_ACCEPTED = False
    MUST_MATCH = True

    def observe(self, side: CheckedSide) -> _PathAndPlain:
        on_the_path = self.exchange.run(side, self.subject)
        last = [on_the_path[ask.name] for ask in self.exchange.rounds[-1]]
        requests = [structs.replace(reply.request, joins_after=0) for reply in last]
        plain = side.complete(self.subject, EngineSetup(), requests)
        names = [ask.name for ask in self.exchange.rounds[-1]]
        return _PathAndPlain(on_the_path, dict(zip(names, plain, strict=True)))

    def read(
        self, seen: _PathAndPlain, base: _PathAndPlain | None, head: _PathAndPlain | None
    ) -> SideReading:
        limit = self.limits.base if seen is base else self.limits.head
        error = self.limits.error_of(paired(seen.plain, seen.on_the_path))
        account = self.limits.describe(error, "its own for one request with no cache")
        return SideReading(error <= limit, account, error, limit)

    def difference(self, base: _PathAndPlain, head: _PathAndPlain) -> str:
        error = self.limits.error_of(paired(base.on_the_path, head.on_the_path))
        differs = self.limits.share_a_setup and error > self.limits.base
        return f"They are {error:.2g} apart." if differs else ""


class CachedPrefixCase(ExchangeCase[int]):
    """Servers keep prefixes in blocks, so only a loss of most of one counts."""

    def observe(self, side: CheckedSide) -> int:
        first, second = self.exchange.run(side, self.subject).values()
        if 2 * second.ending.cached_tokens < len(first.request.tokens):
            raise DeclinedError("it reports no tokens from a cache")
        return second.ending.cached_tokens

    def read(self, seen: int, base: int | None, head: int | None) -> SideReading:
        return SideReading(right=True, account=f"finds {seen} tokens in its cache")

    def difference(self, base: int, head: int) -> str:
        return ""

    def smaller(self) -> Iterator[Self]:
        return iter(())


class ServerMemoryCase(MemoryCase):
    """A server may keep every prompt on purpose, so HEAD is held only to BASE."""

    def read(self, seen: Growth, base: Growth | None, head: Growth | None) -> SideReading:
        return replace(super().read(seen, base, head), right=None)

    def difference(self, base: Growth, head: Growth) -> str:
        allowed = _MEMORY_ROOM * base.bytes_a_request + BYTES_A_REQUEST["resident"]
        return "HEAD keeps more." if head.bytes_a_request > allowed else ""
