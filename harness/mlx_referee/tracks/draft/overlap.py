"""Finds two conversations of which one would give away the other's answer. Pure."""

from bisect import bisect_left
from collections.abc import Sequence

from mlx_referee.formats.text import runs_of

Tokens = tuple[int, ...]
QUOTED_TOKENS = 32
"""A prompt that holds this many tokens in a row from another's continuation quotes it."""


def first_overlap(cases: Sequence[tuple[Tokens, Tokens]]) -> tuple[int, int] | None:
    """Of prompts with their continuations: the one that gives away, and the one given away."""
    whole = sorted((prompt + rest, number) for number, (prompt, rest) in enumerate(cases))
    for number, (prompt, _) in enumerate(cases):
        at = bisect_left(whole, (prompt,))
        for tokens, other in whole[at : at + 2]:
            if other != number and tokens[: len(prompt)] == prompt:
                return other, number
    answers: dict[int, int] = {}
    for number, (prompt, rest) in enumerate(cases):
        answers |= dict.fromkeys(_stretches(rest) - _stretches(prompt), number)
    for number, (prompt, _) in enumerate(cases):
        if quoted := answers.keys() & _stretches(prompt):
            return number, answers[min(quoted)]
    return None


def _stretches(tokens: Tokens) -> set[int]:
    return set(map(hash, runs_of(tokens, QUOTED_TOKENS)))
