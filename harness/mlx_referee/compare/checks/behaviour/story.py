"""The one text that the stand-ins write by themselves, for entries that take no script."""

import numpy as np

from mlx_referee.compare.checks.small_tokenizers import FIRST_TOKENS, VOCABULARY
from mlx_referee.compare.checks.stand_ins import WIDTH
from mlx_referee.sampling import Floats

SPARE_END_TOKENS = ("<end_3>", "<end_4>", "<end_5>", "<end_6>")
"""Each has the id in its name. A stand-in's config files say which of them end a reply."""
STORY_END = 3
STORY_WORDS = (
    *(b"The", b" tea", b" at", b" that", b" caf", b"\xc3", b"\xa9", b" is", b" hot", b","),
    *(b" so", b" we", b" wait", b" ", b"\xf0", b"\x9f", b"\x99", b"\x82", b" here", b"."),
)
_FIRST = len(FIRST_TOKENS) + len(SPARE_END_TOKENS)
STORY = tuple(range(_FIRST, _FIRST + len(STORY_WORDS)))
"""Its tokens, which come straight after the special ones."""
RUNNER_UP = STORY[STORY_WORDS.index(b" wait")]
"""The second most likely token, except where it is the most likely."""


def story_table() -> Floats:
    """The likeliest token has a probability of 1.4%, the runner-up 0.5%, and each other 0.2%."""
    table = np.zeros((WIDTH, VOCABULARY), np.float32)
    table[:, RUNNER_UP] = 1
    for token in range(WIDTH):
        table[token, _next(token)] = 2
    return table


def story_after(token: int, most: int) -> tuple[int, ...]:
    """Return the greedy reply to a prompt that ends in this token, without its end token."""
    written: list[int] = []
    while len(written) < most and (token := _next(token)) != STORY_END:
        written.append(token)
    return tuple(written)


def _next(token: int) -> int:
    row = token % WIDTH
    if row == STORY[-1]:
        return STORY_END
    return row + 1 if row in STORY else STORY[0]
