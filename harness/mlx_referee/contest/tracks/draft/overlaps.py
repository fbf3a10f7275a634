"""Finds conversations of which one's prompt gives away another's continuation. Pure."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from mlx_referee.formats.text import runs_of

QUOTED_TOKENS = 32
"""A prompt that holds this many tokens in a row from another's continuation quotes it."""


class CaseTokens(NamedTuple):
    prompt: tuple[int, ...]
    continuation: tuple[int, ...]


class Giveaway(NamedTuple):
    """The places of two cases in their list."""

    gives_away: int
    given_away: int


def first_overlap(cases: Sequence[CaseTokens]) -> Giveaway | None:
    return next(_overlaps(cases), None)


def without_overlaps(cases: Mapping[str, CaseTokens], public: Sequence[CaseTokens]) -> list[str]:
    """Name the cases that can stay. Of two that overlap, a public or else the earlier one does."""
    names = list(cases)
    while True:
        dropped: set[int] = set()
        for overlap in _overlaps([*public, *(cases[name] for name in names)]):
            later = max(overlap)
            if later >= len(public) and dropped.isdisjoint(overlap):
                dropped.add(later)
        if not dropped:
            return names
        names = [name for n, name in enumerate(names, start=len(public)) if n not in dropped]


def _overlaps(cases: Sequence[CaseTokens]) -> Iterator[Giveaway]:
    yield from _shared_starts(cases)
    yield from _quotations(cases)


def _shared_starts(cases: Sequence[CaseTokens]) -> Iterator[Giveaway]:
    """Find a case whose tokens begin with the whole of another's prompt."""
    whole = sorted((prompt + rest, number) for number, (prompt, rest) in enumerate(cases))
    for number, (prompt, _) in enumerate(cases):
        at = bisect_left(whole, (prompt,))
        for tokens, other in whole[at : at + 2]:
            if other != number and tokens[: len(prompt)] == prompt:
                yield Giveaway(gives_away=other, given_away=number)


def _quotations(cases: Sequence[CaseTokens]) -> Iterator[Giveaway]:
    case_by_stretch: dict[int, int] = {}
    for number, (prompt, rest) in enumerate(cases):
        case_by_stretch |= dict.fromkeys(_stretches(rest) - _stretches(prompt), number)
    for number, (prompt, _) in enumerate(cases):
        if quoted := case_by_stretch.keys() & _stretches(prompt):
            yield Giveaway(gives_away=number, given_away=case_by_stretch[min(quoted)])


def _stretches(tokens: tuple[int, ...]) -> set[int]:
    return {hash(run) for run in runs_of(tokens, QUOTED_TOKENS)}
