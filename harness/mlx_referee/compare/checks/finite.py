"""Runs a conversion once in its own type. A grade is in float32, where nothing overflows."""

from dataclasses import dataclass

from mlx_referee.compare.checks.case import CheckCase, SideReading
from mlx_referee.compare.checks.checked_side import CheckedSide
from mlx_referee.compare.checks.exchanges import describe_tokens, random_tokens
from mlx_referee.compare.checks.plain_pass import Rows
from mlx_referee.completions import FAR

_TOKENS = 8


@dataclass(frozen=True, kw_only=True, eq=False)
class FiniteCase(CheckCase[Rows]):
    vocabulary: int
    seed: int

    CAN_BE_ACCEPTED = False

    def describe(self) -> str:
        return f"One pass over {describe_tokens(self._text_tokens)}"

    def observe(self, side: CheckedSide) -> Rows:
        return side.plain_pass(
            self.subject, self._text_tokens, list(range(_TOKENS)), [[0]] * _TOKENS
        )

    def read(self, seen: Rows, base: Rows | None, head: Rows | None) -> SideReading:
        if all(abs(row.top_logprobs[0]) < FAR / 2 for row in seen):
            return SideReading(right=True, account="gives finite logits")
        return SideReading(right=False, account="gives logits that are not finite")

    def difference(self, base: Rows, head: Rows) -> str:
        return ""

    @property
    def _text_tokens(self) -> tuple[int, ...]:
        return random_tokens([self.seed], _TOKENS, self.vocabulary)
