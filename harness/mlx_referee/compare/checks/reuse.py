"""Sees whether work is saved where it should be: by a cached prefix, or by a right draft."""

from mlx_referee.compare.checks.case import Readings, SideReading
from mlx_referee.compare.checks.checked_side import CheckedSide, CheckedSides
from mlx_referee.compare.checks.exchanges import Ask
from mlx_referee.compare.checks.paths import ExchangeCase, Replies
from mlx_referee.measure.drivers.completions.client import Reply

_SLACK = 1
"""An engine may compute a prefix's last token again."""


class ReuseCase(ExchangeCase[Replies]):
    """A side must reuse what is certain to be there, and as much as the other side does."""

    def observe(self, side: CheckedSide) -> Replies:
        return self.exchange.run(side, self.subject)

    def read(self, seen: Replies, base: Replies | None, head: Replies | None) -> SideReading:
        other = head if seen is base else base
        for ask in self.exchange.asks:
            if fault := _fault(ask, seen[ask.name], other[ask.name] if other else None):
                return SideReading(right=False, account=fault)
        counts = ", ".join(f"{_saved(reply)} in {name}" for name, reply in seen.items())
        return SideReading(right=True, account=f"saves this many tokens: {counts}")

    def arbitrate(
        self, base: Replies | None, head: Replies | None, sides: CheckedSides
    ) -> Readings:
        """Two engines may differ in how much they save, so each is then read by itself."""
        if sides.share_an_engine:
            return super().arbitrate(base, head, sides)
        return Readings(
            base=None if base is None else self.read(base, base, None),
            head=None if head is None else self.read(head, None, head),
        )

    def difference(self, base: Replies, head: Replies) -> str:
        for name, reply in base.items():
            if _saved(head[name]) < _saved(reply) - _SLACK:
                return (
                    f"In {name}, BASE saves {_saved(reply)} tokens and HEAD {_saved(head[name])}."
                )
        return ""


def _saved(reply: Reply) -> int:
    return reply.ending.cached_tokens + sum(piece.from_draft for piece in reply.pieces)


def _fault(ask: Ask, reply: Reply, other: Reply | None) -> str:
    prompt = len(reply.request.tokens)
    cached = reply.ending.cached_tokens
    prefills = f"prefills {prompt - cached} of the {prompt} tokens of {ask.name}"
    if ask.reuses == "nothing":
        return f"{prefills}, from a cache that should have been dropped" if cached > _SLACK else ""
    if ask.reuses == "all" and prompt - cached > ask.tokens + _SLACK:
        return f"{prefills}, although only {ask.tokens} are new"
    if other is None:
        return ""
    if cached < other.ending.cached_tokens - _SLACK:
        return f"{prefills}, and the other side {prompt - other.ending.cached_tokens}"
    if reply.tokens == other.tokens and _saved(reply) < _saved(other) - _SLACK:
        return f"keeps {_saved(reply)} drafts in {ask.name}, and the other side {_saved(other)}"
    return ""
