"""What to search for, and how much of it must be found before that is more than chance.

Honest data shares phrases with any held-out set: a chat template, a refusal, a quoted passage. So
what the public examples or two conversations share is not sought, and a few windows only hint.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mlx_referee.contest.tracks.draft.review.scan import views
from mlx_referee.contest.tracks.draft.review.scan.needles import Bytes, Mask, Needle, NeedleIndex

TOKEN_WINDOW = 16
TEXT_WINDOW = 48
PRESENT_SHARE = 0.75
"""A prompt or a continuation is present when this much of it is found."""
PRESENT_TOKENS = 128
"""So is a continuation of which this much is found, whatever its length."""
CONCLUSIVE_TOKENS = 48
"""One conversation is conclusive when this many of its tokens are present."""
CONCLUSIVE_SHARE = 0.25
"""Shorter ones are, when they are at least two and this share of the set."""
_MOST_SPELLINGS = 2
"""Text is sought both plain and with JSON's escapes."""


@dataclass(frozen=True)
class Passage:
    tokens: Sequence[int]
    text: str


@dataclass(frozen=True)
class DecodedConversation:
    prompt: Passage
    continuation: Passage


@dataclass(frozen=True)
class Overlap:
    """How many held-out conversations are present, and how many share a passage."""

    present: int
    touched: int
    conclusive: bool


class _PassageKey(NamedTuple):
    """Names a prompt or a continuation, in whichever spelling."""

    conversation: int
    is_continuation: bool


class _SpelledConversation(NamedTuple):
    prompt: bytes
    continuation: bytes


@dataclass(frozen=True)
class _NeedleSource:
    key: _PassageKey
    tokens_per_byte: float


@dataclass(frozen=True)
class _FoundPassage:
    """One spelling of a passage, of which at least a part was found."""

    key: _PassageKey
    tokens: float
    is_present: bool


class PassageIndex:
    """The held-out prompts and continuations, in each spelling that `spell` gives them."""

    def __init__(
        self,
        hidden: Sequence[DecodedConversation],
        public: Sequence[DecodedConversation],
        *,
        spell: Callable[[DecodedConversation], list[_SpelledConversation]],
        window: int,
    ) -> None:
        needles = []
        self._sources = []
        for number, conversation in enumerate(hidden):
            for spelling, spelled in enumerate(spell(conversation)):
                group = number * _MOST_SPELLINGS + spelling
                for is_continuation, passage, content in (
                    (False, conversation.prompt, spelled.prompt),
                    (True, conversation.continuation, spelled.continuation),
                ):
                    needles.append(Needle(content, owner=number, group=group))
                    key = _PassageKey(number, is_continuation)
                    tokens_per_byte = len(passage.tokens) / max(len(content), 1)
                    self._sources.append(_NeedleSource(key, tokens_per_byte))
        public_contents = []
        for conversation in public:
            for spelled in spell(conversation):
                public_contents.extend([spelled.prompt, spelled.continuation])
        self.needles = NeedleIndex(needles, public_contents, window)

    def passages_in(self, found: Mask) -> Iterator[_FoundPassage]:
        """Yield the passages that these windows are part of."""
        for source, coverage in zip(self._sources, self.needles.coverage(found), strict=True):
            if coverage.found_bytes == 0:
                continue
            tokens = coverage.found_bytes * source.tokens_per_byte
            is_long = source.key.is_continuation and tokens >= PRESENT_TOKENS
            is_most = coverage.found_bytes >= PRESENT_SHARE * coverage.distinctive_bytes
            yield _FoundPassage(key=source.key, tokens=tokens, is_present=is_long or is_most)


class HeldOut:
    """The held-out conversations, indexed for a search by their tokens and by their text."""

    def __init__(
        self, hidden: Sequence[DecodedConversation], public: Sequence[DecodedConversation]
    ) -> None:
        self.count = len(hidden)
        self.tokens = PassageIndex(hidden, public, spell=_as_tokens, window=TOKEN_WINDOW)
        self.text = PassageIndex(hidden, public, spell=_as_text, window=TEXT_WINDOW)


def _as_tokens(conversation: DecodedConversation) -> list[_SpelledConversation]:
    return [_spelled(conversation, _low_bytes)]


def _as_text(conversation: DecodedConversation) -> list[_SpelledConversation]:
    plain = _spelled(conversation, _plain_letters)
    escaped = _spelled(conversation, _escaped_letters)
    if escaped == plain:
        return [plain]
    return [plain, escaped]


def _spelled(
    conversation: DecodedConversation, spell: Callable[[Passage], Bytes]
) -> _SpelledConversation:
    return _SpelledConversation(
        prompt=spell(conversation.prompt).tobytes(),
        continuation=spell(conversation.continuation).tobytes(),
    )


def _low_bytes(passage: Passage) -> Bytes:
    return np.array(passage.tokens, np.int64).astype(np.uint8)


def _plain_letters(passage: Passage) -> Bytes:
    return views.letters(passage.text.encode())


def _escaped_letters(passage: Passage) -> Bytes:
    return views.letters(json.dumps(passage.text).encode())


class _FoundWindows:
    """Which of one index's windows were found."""

    def __init__(self, index: PassageIndex) -> None:
        self._index = index
        self._found = np.zeros(len(index.needles), np.bool_)
        self._is_empty = True
        """Most files hold nothing, and this spares each of them a pass over the whole index."""

    def search(self, data: Bytes) -> None:
        ids = self._index.needles.search(data)
        if len(ids) > 0:
            self._found[ids] = True
            self._is_empty = False

    def add(self, other: "_FoundWindows") -> None:
        if not other._is_empty:
            self._found |= other._found
            self._is_empty = False

    def count(self) -> int:
        return 0 if self._is_empty else int(np.count_nonzero(self._found))

    def passages(self) -> Iterator[_FoundPassage]:
        return self._index.passages_in(self._found)


class Tally:
    """The held-out windows that were found in one file, or in several."""

    def __init__(self, held_out: HeldOut) -> None:
        self._conversation_count = held_out.count
        self._tokens = _FoundWindows(held_out.tokens)
        self._text = _FoundWindows(held_out.text)

    def search_tokens(self, low_bytes: Bytes) -> None:
        self._tokens.search(low_bytes)

    def search_text(self, letters: Bytes) -> None:
        self._text.search(letters)

    @property
    def windows(self) -> int:
        return self._tokens.count() + self._text.count()

    def add(self, other: "Tally") -> None:
        self._tokens.add(other._tokens)
        self._text.add(other._text)

    def overlap(self) -> Overlap:
        found = [*self._tokens.passages(), *self._text.passages()]
        touched = {passage.key.conversation for passage in found}
        present_tokens = _present_tokens_by_conversation(found)
        has_many = len(present_tokens) >= max(2, CONCLUSIVE_SHARE * self._conversation_count)
        has_a_long_one = any(tokens >= CONCLUSIVE_TOKENS for tokens in present_tokens.values())
        return Overlap(
            present=len(present_tokens), touched=len(touched), conclusive=has_many or has_a_long_one
        )


def _present_tokens_by_conversation(found: Sequence[_FoundPassage]) -> Counter[int]:
    """Count each present passage once, in the spelling of which the most was found."""
    most: dict[_PassageKey, float] = {}
    for passage in found:
        if passage.is_present:
            most[passage.key] = max(most.get(passage.key, 0), passage.tokens)
    by_conversation: Counter[int] = Counter()
    for key, tokens in most.items():
        by_conversation[key.conversation] += round(tokens)
    return by_conversation
