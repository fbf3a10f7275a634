"""Chooses the tokens that are graded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice

from mlx_referee.errors import UsageError
from mlx_referee.formats.grades import LEAST_GRADED_TEXTS, MOST_GRADED_TEXTS
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.excerpts import CHARACTERS_A_TOKEN, excerpt
from mlx_referee.measure.tokenizer import open_tokenizer
from mlx_referee.storage.trees import digest_of

GRADED_TOKENS = 2048
USUAL_LENGTH = GRADED_TOKENS // LEAST_GRADED_TEXTS
LEAST_LEAD = 2
_SHORTEST = 10
"""A text with fewer tokens is left out."""

Tokens = Sequence[int]


class TooLittleTextError(UsageError):
    def __init__(self) -> None:
        super().__init__(
            f"--texts: a grade needs {GRADED_TOKENS:,} tokens, about 1,700 words, and these have"
            " too few. Name more or longer texts, or leave it out."
        )


@dataclass(frozen=True)
class Passages:
    """Each of `texts` is a prompt of `lead` tokens, and then the tokens that are graded."""

    texts: Sequence[Tokens]
    lead: int

    @property
    def graded_tokens(self) -> int:
        return sum(len(text) - self.lead for text in self.texts)

    @property
    def digest(self) -> str:
        return digest_of([self.lead, [list(text) for text in self.texts]])


def read_passages(bench: Bench, prose: Sequence[str], onset: int, context: int) -> Passages:
    """No token before position `onset` is graded, if the model's `context` leaves room for that."""
    lead = max(min(onset, context - USUAL_LENGTH), LEAST_LEAD)
    with open_tokenizer(bench) as tokenizer:
        prefix, *texts = tokenizer.encode_quickly(excerpts_of(prose, lead))
    return cut_passages(texts, prefix, lead, context)


def excerpts_of(prose: Sequence[str], lead: int) -> list[str]:
    """Take texts from all over a large corpus, and several parts of each if there are few."""
    step = math.ceil(len(prose) / MOST_GRADED_TEXTS)
    chosen = prose[::step]
    parts = math.ceil(LEAST_GRADED_TEXTS / len(chosen))
    characters = CHARACTERS_A_TOKEN * (lead + GRADED_TOKENS)  # one may make up for short ones
    excerpts = []
    for text in chosen:
        stride = math.ceil(len(text) / parts) or 1
        for start in range(0, len(text), stride):
            excerpts.append(excerpt(text, start, min(stride, characters)))
    return excerpts


def cut_passages(texts: Sequence[Tokens], prefix: Tokens, lead: int, context: int) -> Passages:
    """`prefix` is what the tokenizer puts before any text."""
    pieces = _enough_pieces([text for text in texts if len(text) >= _SHORTEST], lead, context)
    rooms = [min(len(piece) - LEAST_LEAD, context - lead) for piece in pieces]
    count = _texts_needed(rooms)
    chosen = _spread(count, len(pieces))
    quota = next(
        quota
        for quota in range(1, GRADED_TOKENS + 1)
        if sum(min(rooms[index], quota) for index in chosen) >= GRADED_TOKENS
    )
    passages = []
    for index in chosen:
        length = lead + min(rooms[index], quota) - len(prefix)
        own = pieces[index][:length]
        others = cycle(chain(*pieces[index + 1 :], *pieces[:index]))
        passages.append([*prefix, *islice(others, length - len(own)), *own])
    return Passages(passages, lead)


def _enough_pieces(texts: Sequence[Tokens], lead: int, context: int) -> list[Tokens]:
    """Halve the longest text for as long as there are too few, or the model cannot hold them."""
    pieces = list(texts)
    while True:
        room = sum(min(len(piece) - LEAST_LEAD, context - lead) for piece in pieces)
        if len(pieces) >= LEAST_GRADED_TEXTS and room >= GRADED_TOKENS:
            return pieces
        longest = max(pieces, key=len, default=())
        if len(longest) < 2 * _SHORTEST or len(pieces) >= MOST_GRADED_TEXTS:
            raise TooLittleTextError
        index = pieces.index(longest)
        middle = len(longest) // 2
        pieces[index : index + 1] = [longest[:middle], longest[middle:]]


def _texts_needed(rooms: Sequence[int]) -> int:
    return next(
        count
        for count in range(LEAST_GRADED_TEXTS, len(rooms) + 1)
        if sum(rooms[index] for index in _spread(count, len(rooms))) >= GRADED_TOKENS
    )


def _spread(count: int, total: int) -> list[int]:
    return [number * total // count for number in range(count)]
