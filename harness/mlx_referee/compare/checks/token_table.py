"""The logits of the stand-in on which samplers and penalties are tried.

Its tokens fall into groups, and a text stays in the group in which it began.
"""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from mlx_referee.compare.checks.checked_side import CheckSubject
from mlx_referee.compare.checks.small_tokenizers import write_small_tokenizer
from mlx_referee.compare.checks.stand_ins import WIDTH, write_table_model
from mlx_referee.sampling import Floats

_OUT_OF_REACH = -40.0
_OFFSET = 3.0
"""So that logits are not log-probabilities already."""


@dataclass(frozen=True)
class TokenGroup:
    """After any of its tokens, the next has the same chances. The likeliest comes first."""

    tokens: tuple[int, ...]
    chances: tuple[float, ...]

    def describe(self) -> str:
        return str(dict(zip(self.tokens, self.chances, strict=True)))


PEAKED = TokenGroup(
    tokens=(9, 4, 14, 7, 12, 3, 10, 6, 13, 5, 11, 8),
    chances=(0.31, 0.2, 0.13, 0.1, 0.07, 0.055, 0.045, 0.035, 0.025, 0.016, 0.009, 0.005),
)
FLAT = TokenGroup(
    tokens=(22, 26, 17, 24, 15, 20, 25, 18, 21, 16, 23, 19),
    chances=(0.165, 0.145, 0.125, 0.105, 0.095, 0.08, 0.072, 0.063, 0.054, 0.04, 0.033, 0.023),
)
CHAINED = tuple(range(WIDTH - 16, WIDTH))
"""Each of these has logits of its own, of both signs, for the others."""


@cache
def token_table() -> Floats:
    table = np.full((WIDTH, WIDTH), _OUT_OF_REACH, np.float32)
    table[:, CHAINED] = np.random.default_rng(0).normal(scale=1.5, size=(WIDTH, len(CHAINED)))
    for group in (PEAKED, FLAT):
        table[group.tokens, :] = _OUT_OF_REACH
        table[np.ix_(group.tokens, group.tokens)] = np.log(group.chances) + _OFFSET
    return table


def write_token_table(folder: Path) -> CheckSubject:
    write_table_model(folder, token_table())
    write_small_tokenizer(folder)
    return CheckSubject("a stand-in", folder)
