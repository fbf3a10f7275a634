"""A case: one thing that both sides are asked, and how to tell whether each got it right."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple, Self, TypeVar

from mlx_referee.compare.checks.checked_side import CheckedSide, CheckedSides, CheckSubject

Seen = TypeVar("Seen")


@dataclass(frozen=True)
class SideReading:
    """What is to be said of one side in one case."""

    right: bool | None
    """None if there is no answer to hold it to. It is then held only to the other side."""
    account: str
    """What it did, as the rest of a sentence that begins with the side's name."""
    error: float | None = None
    """How far it is from the truth. It is over the `limit` exactly if the side is wrong."""
    limit: float | None = None


class Readings(NamedTuple):
    """A side that raised has none."""

    base: SideReading | None
    head: SideReading | None


@dataclass(frozen=True, kw_only=True, eq=False)
class CheckCase(ABC, Generic[Seen]):
    check: str
    subject: CheckSubject

    CAN_BE_ACCEPTED: ClassVar[bool] = True
    """Whether a wrong result can be an intended change. Disagreeing with oneself cannot."""
    MUST_MATCH: ClassVar[bool] = False
    """Whether several results are right, and HEAD must keep to the one that BASE gives."""

    @abstractmethod
    def describe(self) -> str:
        """Say what is asked, so that a reader could ask it too."""

    @abstractmethod
    def observe(self, side: CheckedSide) -> Seen:
        """Ask one side. A crash or a refusal is left to rise."""

    @abstractmethod
    def read(self, seen: Seen, base: Seen | None, head: Seen | None) -> SideReading:
        """Judge what one side did. `seen` is `base` or `head`. A side that raised is None."""

    @abstractmethod
    def difference(self, base: Seen, head: Seen) -> str:
        """Say in a sentence how the sides differ, or return nothing if they match."""

    def arbitrate(self, base: Seen | None, head: Seen | None, sides: CheckedSides) -> Readings:
        """Read both sides. A case that has further questions for them asks those here."""
        return Readings(
            base=None if base is None else self.read(base, base, head),
            head=None if head is None else self.read(head, base, head),
        )

    def repeats(self) -> Iterator[Self]:
        """Yield cases of the same shape with other tokens, if rounding alone could fail this one.

        It then counts as wrong only if one of them is wrong too.
        """
        return iter(())

    def smaller(self) -> Iterator[Self]:
        """Yield cases that ask for less, those that ask for least first."""
        return iter(())

    def tokens(self) -> tuple[int, int]:
        """Count the tokens to prefill and to decode, by which its cost is estimated."""
        return 0, 0
