"""Says whether tokens were drawn with the right chances, and bounds the false alarms. Pure."""

import math
from collections.abc import Sequence

import numpy as np

from mlx_referee.compare.checks.sampler_definitions import Scores

FALSE_ALARM = 1e-7
"""At most, the chance that one token of a sound sampler comes too often. Too seldom is as much."""
LIMIT = -math.log(FALSE_ALARM)
_IMPOSSIBLE = 1e-30


def surprise(count: int, draws: int, chance: float) -> float:
    """Return s, such that a count so far from its mean on that side has a chance under exp(-s).

    This is Chernoff's bound, which holds for any number of draws.
    """
    share = count / draws
    chance = min(max(chance, _IMPOSSIBLE), 1 - 1e-12)
    pairs = ((share, chance), (1 - share, 1 - chance))
    return draws * sum(found * math.log(found / right) for found, right in pairs if found)


def counts_fault(counts: Sequence[int], chances: Scores) -> str:
    """Name the token whose count is furthest from what its chance says, if that is too far."""
    draws = sum(counts)
    surprises = [
        surprise(count, draws, chance) for count, chance in zip(counts, chances, strict=True)
    ]
    token = int(np.argmax(surprises))
    if surprises[token] <= LIMIT:
        return ""
    right = f"about {draws * chances[token]:,.0f} are right" if chances[token] else "none is right"
    return f"draws token {token} {counts[token]:,} times in {draws:,}, where {right}"


def counts_difference(base: Sequence[int], head: Sequence[int]) -> str:
    """If both sides draw alike, each draw of a token is as likely to be one's as the other's."""
    for token, (by_base, by_head) in enumerate(zip(base, head, strict=True)):
        if by_base + by_head and surprise(by_base, by_base + by_head, 0.5) > LIMIT:
            return f"BASE draws token {token} {by_base:,} times, and HEAD {by_head:,}."
    return ""


def has_twins(texts: Sequence[tuple[int, ...]], chances: Scores) -> bool:
    """Say whether two texts are the same, although chance cannot explain that."""
    chance_of_twins = len(texts) ** 2 * float(chances @ chances) ** len(texts[0])
    return len(set(texts)) < len(texts) and chance_of_twins < FALSE_ALARM
