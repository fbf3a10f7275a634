"""Holds HEAD's plain pass to BASE's, and finds out which is right if they differ."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mlx_referee.compare.checks.agreement import errors_against, exact_limit, root_mean_square
from mlx_referee.compare.checks.case import CheckCase, Readings, SideReading
from mlx_referee.compare.checks.checked_side import CheckedSide, CheckedSides
from mlx_referee.compare.checks.examination import attempt
from mlx_referee.compare.checks.exchanges import describe_tokens, random_tokens, shorter_counts
from mlx_referee.completions import CompletionRequest, DeclinedError, EngineSetup, PlainRow
from mlx_referee.measure.drivers.completions.client import Reply

POSITIONS = 24
"""So many of the last positions are compared. A fault at an earlier one reaches them."""
_RANDOM_IDS = 8
_PREFILLED = 4
_FIRST_LOOK = 64
"""A long text is decoded whole only if HEAD agrees with BASE's decoding of so many tokens."""
_UNJUDGED = SideReading(right=None, account="runs it, and nothing says what is right")

Rows = Sequence[PlainRow]


@dataclass(frozen=True, kw_only=True, eq=False)
class PlainPassCase(CheckCase[Rows]):
    length: int
    vocabulary: int
    seed: int
    variant: int = 0
    has_ties: bool = False

    def describe(self) -> str:
        return f"One pass with no cache over {describe_tokens(self.text_tokens)}"

    def observe(self, side: CheckedSide) -> Rows:
        positions = list(range(self.length)[-POSITIONS:])
        ids = random_tokens([self.seed], _RANDOM_IDS, self.vocabulary)
        ids += (1, 2, self.vocabulary - 1)  # where special tokens and padding lie
        return side.plain_pass(self.subject, self.text_tokens, positions, [ids] * len(positions))

    def read(self, seen: Rows, base: Rows | None, head: Rows | None) -> SideReading:
        """With nobody to say otherwise, BASE is right."""
        if base is None:
            return _UNJUDGED
        if seen is base:
            return SideReading(right=True, account=f"ends with {_ending(seen)}")
        return self._held_to(base, "BASE", seen)

    def arbitrate(self, base: Rows | None, head: Rows | None, sides: CheckedSides) -> Readings:
        if sides.reference and (truth := self._from_the_reference(sides.reference)):
            return Readings(
                base=self._held_to(truth, "the reference", base) if base else None,
                head=self._held_to(truth, "the reference", head) if head else None,
            )
        if sides.head is sides.base:
            reading = _UNJUDGED if head else None
            return Readings(base=reading, head=reading)
        may_be_a_fix = sides.share_weights and base and head and self.difference(base, head)
        if may_be_a_fix and self._base_decodes_as_head(sides):
            return Readings(
                base=SideReading(False, "differs from what it decodes, one token at a time"),
                head=SideReading(True, "agrees with what both sides decode"),
            )
        return super().arbitrate(base, head, sides)

    def difference(self, base: Rows, head: Rows) -> str:
        distance = _distance(base, head)
        return f"They are {distance:.2g} apart." if distance > exact_limit(self.length) else ""

    def repeats(self) -> Iterator[Self]:
        steps = (1, 2) if self.has_ties else ()
        return (replace(self, variant=self.variant + step) for step in steps)

    def smaller(self) -> Iterator[Self]:
        return (replace(self, length=length) for length in shorter_counts(self.length))

    def tokens(self) -> tuple[int, int]:
        return self.length, 0

    @property
    def text_tokens(self) -> tuple[int, ...]:
        return random_tokens([self.seed, self.variant], self.length, self.vocabulary)

    def _held_to(self, truth: Rows, whose: str, seen: Rows) -> SideReading:
        error = _distance(truth, seen)
        limit = exact_limit(self.length)
        account = f"agrees with {whose}"
        if error > limit:
            account = f"is {error:.2g} from {whose}, and ends with {_ending(seen)}"
        return SideReading(right=error <= limit, account=account, error=error, limit=limit)

    def _from_the_reference(self, reference: CheckedSide) -> Rows | None:
        try:
            return self.observe(reference)
        except DeclinedError:
            return None

    def _base_decodes_as_head(self, sides: CheckedSides) -> bool:
        """Say whether BASE's own decoding is what HEAD's plain pass gives, and not its own."""

        def decoded(length: int) -> Reply:
            script = (*self.text_tokens[_PREFILLED:length], 0)
            request = CompletionRequest(
                tokens=self.text_tokens[:_PREFILLED],
                max_tokens=len(script),
                script=script,
                logprobs=True,
            )
            return sides.base.complete(self.subject, EngineSetup(), [request])[0]

        def agrees_only_with_head() -> bool:
            reply = decoded(_FIRST_LOOK)
            if self.length > _FIRST_LOOK and self._reads_alike(sides.head, reply):
                reply = decoded(self.length)
            return self._reads_alike(sides.head, reply) and not self._reads_alike(sides.base, reply)

        return attempt(agrees_only_with_head) is True

    def _reads_alike(self, side: CheckedSide, reply: Reply) -> bool:
        errors = errors_against(side, self.subject, {"": reply}, normalised=True)
        return all(each.error <= exact_limit(self.length) for each in errors)


def _distance(first: Rows, second: Rows) -> float:
    """Take the worst position."""
    return max(map(_row_distance, first, second))


def _row_distance(first: PlainRow, second: PlainRow) -> float:
    by_token = root_mean_square(np.subtract(first.logprobs, second.logprobs))
    by_place = root_mean_square(np.subtract(first.top_logprobs, second.top_logprobs))
    values = dict(zip(second.top_ids, second.top_logprobs, strict=True))
    of_the_best = first.top_logprobs[0] - values.get(first.top_ids[0], second.top_logprobs[-1])
    return max(by_token, by_place, abs(of_the_best) / 2)


def _ending(rows: Rows) -> str:
    last = rows[-1]
    return f"token {last.top_ids[0]} first, at a log-probability of {last.top_logprobs[0]:.4g}"
