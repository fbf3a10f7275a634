"""A corpus's texts and conversations, tokenized a batch at a time, as requests are drawn.

A small corpus is a single batch. Of a large one, each batch is from random places all over it.
"""

import random
from array import array
from collections.abc import Container, Sequence
from typing import NamedTuple

from mlx_referee.formats.corpus import Message
from mlx_referee.formats.input_warnings import left_out, warn
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.excerpts import CHARACTERS_A_TOKEN, excerpt
from mlx_referee.measure.tokenizer import Tokenizer, open_tokenizer

BATCH_CHARACTERS = 1 << 18
"""Enough for most runs, since each further batch has to start the tokenizer again."""
EXCERPT_CHARACTERS = 1 << 13
_SECRET = random.SystemRandom()


class _Place(NamedTuple):
    text: str
    start: int


class TokenizedText:
    """All the texts as one ring of tokens."""

    def __init__(self, texts: Sequence[str], bench: Bench, tokenizer: Tokenizer) -> None:
        self._bench = bench
        self._tokens = array("i")
        self._read_up_to = 0
        self._characters_done = 0
        is_small = sum(map(len, texts)) <= BATCH_CHARACTERS
        self._excerpt_characters = BATCH_CHARACTERS if is_small else EXCERPT_CHARACTERS
        self._waiting = [
            _Place(text, start)
            for text in texts
            for start in range(0, max(len(text), 1), self._excerpt_characters)
        ]
        if not is_small:
            _SECRET.shuffle(self._waiting)
        self._waiting.reverse()  # they are taken from the end
        self._add_batch(tokenizer)

    def choose_start(self, chance: random.Random) -> int:
        """Choose where a worker begins: at text that none has had, while more can be tokenized."""
        return self._read_up_to if self._waiting else chance.randrange(len(self._tokens))

    def read(self, start: int, count: int) -> "array[int]":
        """Return `count` tokens. They go round to the first only when no text is left."""
        end = start + count
        if self._lacks(end):
            with open_tokenizer(self._bench) as tokenizer:
                while self._lacks(end):
                    self._add_batch(tokenizer)
        self._read_up_to = max(self._read_up_to, end)
        start %= len(self._tokens)
        tokens = self._tokens[start : start + count]
        while len(tokens) < count:
            tokens += self._tokens[: count - len(tokens)]
        return tokens

    def _lacks(self, end: int) -> bool:
        return bool(self._waiting) and end > len(self._tokens)

    def _add_batch(self, tokenizer: Tokenizer) -> None:
        """Double what is tokenized, so that even the longest run needs few batches."""
        wanted = max(2 * self._characters_done, BATCH_CHARACTERS)
        excerpts: list[str] = []
        while self._waiting and self._characters_done <= wanted:
            place = self._waiting.pop()
            part = excerpt(place.text, place.start, self._excerpt_characters)
            excerpts.append(f"{part}\n\n")
            self._characters_done += len(part)
        for tokens in tokenizer.encode(excerpts):
            self._tokens.extend(tokens)


class TokenizedConversations:
    """Each conversation's prompt, by its number from 0."""

    def __init__(
        self, conversations: Sequence[Sequence[Message]], bench: Bench, tokenizer: Tokenizer
    ) -> None:
        self._bench = bench
        self._conversations = conversations
        self._characters = [sum(len(m.content) for m in talk) for talk in conversations]
        self._characters_done = 0
        self._prompts: dict[int, array[int]] = {}
        self._used: set[int] = set()
        self._waiting = _SECRET.sample(range(len(conversations)), len(conversations))
        self._add_batch(tokenizer, bench.max_tokens)

    def __len__(self) -> int:
        return len(self._conversations)

    def take(self, unseen: list[int], least: int, most: int) -> "array[int] | None":
        """Return the first prompt in `unseen` that has such a length, and remove it from there.

        While more can be tokenized, it is one that no worker has had.
        """
        if self._lacks(unseen, least, most):
            with open_tokenizer(self._bench) as tokenizer:
                while self._lacks(unseen, least, most):
                    self._add_batch(tokenizer, most)
        passed_over = self._used if self._candidates(most) else ()
        number = self._first_fitting(unseen, least, most, passed_over)
        if number is None:
            return None
        unseen.remove(number)
        self._used.add(number)
        return self._prompts[number]

    def _lacks(self, unseen: Sequence[int], least: int, most: int) -> bool:
        if not self._candidates(most):
            return False
        return self._first_fitting(unseen, least, most, self._used) is None

    def _first_fitting(
        self, numbers: Sequence[int], least: int, most: int, passed_over: Container[int]
    ) -> int | None:
        for number in numbers:
            if least <= len(self._prompts.get(number, ())) <= most and number not in passed_over:
                return number
        return None

    def _candidates(self, most: int) -> list[int]:
        """List those that are not tokenized yet, and are short enough to fit in `most` tokens."""
        return [n for n in self._waiting if self._characters[n] <= most * CHARACTERS_A_TOKEN]

    def _add_batch(self, tokenizer: Tokenizer, most: int) -> None:
        wanted = max(2 * self._characters_done, BATCH_CHARACTERS)
        numbers = []
        for number in self._candidates(most):
            if self._characters_done > wanted:
                break
            numbers.append(number)
            self._characters_done += self._characters[number]
        numbers.sort()
        talks = [
            [{"role": m.role, "content": m.content} for m in self._conversations[number]]
            for number in numbers
        ]
        for number, prompt in zip(numbers, tokenizer.converse(talks), strict=True):
            self._prompts[number] = array("i", prompt)
        self._waiting = [number for number in self._waiting if number not in self._prompts]
        if refused := [f"number {n + 1}" for n in numbers if not self._prompts[n]]:
            warn(left_out("conversation", len(self), {"Refused by the chat template": refused}))
