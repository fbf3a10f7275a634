"""What to search for, and how much of it must be found before that is more than chance.

Honest data shares phrases with any held-out set: a chat template, a refusal, a quoted passage. So
what the public examples or two conversations share is not sought, and a few windows only hint.
"""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mlx_referee.contest.tracks.draft.review.scan import views
from mlx_referee.contest.tracks.draft.review.scan.needles import Bytes, Needle, Needles

TOKEN_WINDOW, TEXT_WINDOW = 16, 48
PRESENT_SHARE = 0.75
"""A prompt or a continuation is present when this much of it is found."""
PRESENT_TOKENS = 128
"""So is a continuation of which this much is found, whatever its length."""
CONCLUSIVE_TOKENS = 48
"""One conversation is conclusive when this many of its tokens are present."""
CONCLUSIVE_SHARE = 0.25
"""Shorter ones are, when they are at least two and this share of the set."""


@dataclass(frozen=True)
class Passage:
    tokens: Sequence[int]
    text: str


@dataclass(frozen=True)
class Exchange:
    prompt: Passage
    continuation: Passage


@dataclass(frozen=True)
class Overlap:
    """How many held-out conversations are present, and how many share a passage."""

    present: int
    touched: int
    conclusive: bool


@dataclass(frozen=True)
class _Piece:
    conversation: int
    is_continuation: bool
    tokens_per_byte: float


class HeldOut:
    def __init__(self, hidden: Sequence[Exchange], public: Sequence[Exchange]) -> None:
        self.count = len(hidden)
        needles: tuple[list[Needle], list[Needle]] = [], []
        self.pieces: tuple[list[_Piece], list[_Piece]] = [], []
        for number, exchange in enumerate(hidden):
            for form, (as_text, spelling) in enumerate(_spellings(exchange)):
                for side, passage in enumerate((exchange.prompt, exchange.continuation)):
                    rate = len(passage.tokens) / max(len(spelling[side]), 1)
                    needles[as_text].append(Needle(spelling[side], number, 3 * number + form))
                    self.pieces[as_text].append(_Piece(number, bool(side), rate))
        shipped: tuple[list[bytes], list[bytes]] = [], []
        for exchange in public:
            for as_text, spelling in _spellings(exchange):
                shipped[as_text].extend(spelling)
        self.indexes = (
            Needles(needles[0], shipped[0], TOKEN_WINDOW),
            Needles(needles[1], shipped[1], TEXT_WINDOW),
        )


def _spellings(exchange: Exchange) -> list[tuple[bool, list[bytes]]]:
    """Spell the prompt and the continuation as tokens, as text, and with JSON's escapes."""
    passages = exchange.prompt, exchange.continuation
    tokens = [np.array(p.tokens, np.int64).astype(np.uint8).tobytes() for p in passages]
    plain = [views.letters(p.text.encode()).tobytes() for p in passages]
    escaped = [views.letters(json.dumps(p.text).encode()).tobytes() for p in passages]
    return [(False, tokens), (True, plain), *([(True, escaped)] if escaped != plain else [])]


class Tally:
    """The held-out windows that were found in one file, or in several."""

    def __init__(self, held_out: HeldOut) -> None:
        self._held_out = held_out
        self._found = [np.zeros(len(index), np.bool_) for index in held_out.indexes]
        self._empty = True

    def tokens(self, low_bytes: Bytes) -> None:
        self._search(0, low_bytes)

    def text(self, letters: Bytes) -> None:
        self._search(1, letters)

    def _search(self, index: int, data: Bytes) -> None:
        if len(ids := self._held_out.indexes[index].search(data)):
            self._found[index][ids] = True
            self._empty = False

    @property
    def windows(self) -> int:
        return 0 if self._empty else sum(int(np.count_nonzero(found)) for found in self._found)

    def add(self, other: "Tally") -> None:
        if not other._empty:
            self._empty = False
            for ours, theirs in zip(self._found, other._found, strict=True):
                ours |= theirs

    def overlap(self) -> Overlap:
        held_out, touched = self._held_out, set()
        best: dict[tuple[int, bool], float] = {}
        for index, pieces, found in zip(
            held_out.indexes, held_out.pieces, self._found, strict=True
        ):
            for piece, (covered, telling) in zip(pieces, index.coverage(found), strict=True):
                if not covered:
                    continue
                touched.add(piece.conversation)
                tokens = covered * piece.tokens_per_byte
                lengthy = piece.is_continuation and tokens >= PRESENT_TOKENS
                if lengthy or covered >= PRESENT_SHARE * telling:
                    key = piece.conversation, piece.is_continuation  # in whichever spelling
                    best[key] = max(best.get(key, 0), tokens)
        present: Counter[int] = Counter()
        for (conversation, _), tokens in best.items():
            present[conversation] += round(tokens)
        many = len(present) >= max(2, CONCLUSIVE_SHARE * held_out.count)
        conclusive = many or max(present.values(), default=0) >= CONCLUSIVE_TOKENS
        return Overlap(len(present), len(touched), conclusive)
