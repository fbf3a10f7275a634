"""Finds memory that grows with each request."""

from dataclasses import dataclass, replace

from mlx_referee.compare.checks.case import CheckCase, SideReading
from mlx_referee.compare.checks.checked_side import CheckedSide
from mlx_referee.compare.checks.exchanges import Exchange

BYTES_A_REQUEST = {"arrays": 1024, "python": 16_384, "resident": 1_000_000}
"""For each kind of memory, the growth that noise and bookkeeping explain."""
MOST_ROUNDS = 12
"""Memory that still grows after so many rounds is no cache that is filling up."""
_KINDS = {"arrays": "arrays", "python": "Python's objects", "resident": "resident memory"}
_ROOM = 1.25


@dataclass(frozen=True)
class Growth:
    """The least that one kind of memory grew in any round, for each request."""

    kind: str
    bytes_a_request: float
    requests: int


@dataclass(frozen=True, kw_only=True, eq=False)
class MemoryCase(CheckCase[Growth]):
    exchange: Exchange

    def describe(self) -> str:
        return f"Again and again, with other tokens:\n{self.exchange.describe()}"

    def observe(self, side: CheckedSide) -> Growth:
        requests = len(self.exchange.asks)
        self.exchange.run(side, self.subject)
        before = self._count(side, goes_on=True)
        least = dict.fromkeys(before, float("inf"))
        for number in range(1, MOST_ROUNDS + 1):
            replace(self.exchange, variant=number).run(side, self.subject)
            after = self._count(side, goes_on=True)
            least = {
                kind: min(least[kind], (after[kind] - before[kind]) / requests) for kind in least
            }
            before = after
            worst = max(least, key=lambda kind: least[kind] / BYTES_A_REQUEST[kind])
            if least[worst] <= BYTES_A_REQUEST[worst]:
                break
        self._count(side, goes_on=False)
        return Growth(worst, max(least[worst], 0), requests=number * requests)

    def read(self, seen: Growth, base: Growth | None, head: Growth | None) -> SideReading:
        if seen.bytes_a_request <= BYTES_A_REQUEST[seen.kind]:
            return SideReading(right=True, account="keeps nothing of a request")
        account = (
            f"keeps {seen.bytes_a_request / 1000:,.1f} kB of {_KINDS[seen.kind]} for each of"
            f" {seen.requests} requests"
        )
        return SideReading(right=False, account=account)

    def difference(self, base: Growth, head: Growth) -> str:
        return "HEAD keeps more." if head.bytes_a_request > _ROOM * base.bytes_a_request else ""

    def tokens(self) -> tuple[int, int]:
        asks = self.exchange.asks
        return 3 * sum(ask.tokens for ask in asks), 3 * sum(ask.writes for ask in asks)

    def _count(self, side: CheckedSide, goes_on: bool) -> dict[str, int]:
        held: dict[str, int] = side.ask(
            self.subject, "count_memory", dict[str, int], goes_on=goes_on
        )
        return held
