"""Cuts a golden's prompts from all over the texts, and tokenizes little more than they need."""

from array import array
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from mlx_referee.formats.golden import case_name
from mlx_referee.measure.excerpts import CHARACTERS_A_TOKEN, LONGEST_WORD, excerpt
from mlx_referee.measure.tokenizer import Tokenizer
from mlx_referee.progress import Progress

SMALL_CHARACTERS = 1 << 20
"""Texts of up to this much in all are tokenized whole, and give every prompt that they hold."""
PromptIds = tuple[int, ...]


def cut_prompts(
    tokenizer: Tokenizer, texts: Mapping[str, str], length: int, wanted: int, progress: Progress
) -> dict[str, PromptIds]:
    """Return distinct prompts that do not overlap: `wanted` or more, or all that there are."""
    cutter = _Cutter(tokenizer, length)
    characters = sum(len(text) for text in texts.values())
    most = None if characters <= SMALL_CHARACTERS else wanted
    prompts: dict[str, PromptIds] = {}
    if characters > max(SMALL_CHARACTERS, wanted * cutter.excerpt_characters):
        sampled = {name: cutter.from_excerpts(name, text) for name, text in texts.items()}
        prompts = _take_in_rotation(sampled, most)
    if len(prompts) < wanted:  # excerpts waste text, so only the whole can show that it runs out
        whole = {name: cutter.from_whole(name, text) for name, text in texts.items()}
        prompts = _take_in_rotation(whole, most)
    for name, count in cutter.too_short.items():
        progress.warn(f"{name!a} is skipped: it has {count} of {cutter.text_tokens} tokens.")
    return prompts


class _Cutter:
    """Tokenizes a text only once a prompt is asked of it.

    A prompt is the tokenizer's prefix, followed by `text_tokens` tokens of the text.
    """

    def __init__(self, tokenizer: Tokenizer, length: int) -> None:
        self._tokenizer = tokenizer
        self._prefix = tokenizer.prefix()
        self.text_tokens = max(length - len(self._prefix), 1)
        self.excerpt_characters = CHARACTERS_A_TOKEN * self.text_tokens + 2 * LONGEST_WORD
        self.too_short: dict[str, int] = {}

    def from_excerpts(self, name: str, text: str) -> Iterator[PromptIds]:
        """Yield one prompt from each excerpt that is long enough."""
        if len(text) <= self.excerpt_characters:
            yield from self.from_whole(name, text)
            return
        for start in spread_out(range(0, len(text), self.excerpt_characters)):
            (tokens,) = self._tokenizer.encode([excerpt(text, start, self.excerpt_characters)])
            yield from islice(self._prompts_in(tokens), 1)

    def from_whole(self, name: str, text: str) -> Iterator[PromptIds]:
        tokens = array("i")
        for start in range(0, len(text), SMALL_CHARACTERS):
            (part,) = self._tokenizer.encode([excerpt(text, start, SMALL_CHARACTERS)])
            tokens.extend(part)
        if len(tokens) < self.text_tokens:
            self.too_short[name] = len(tokens)
        yield from self._prompts_in(tokens)

    def _prompts_in(self, tokens: Sequence[int]) -> Iterator[PromptIds]:
        length = self.text_tokens
        for start in spread_out(range(0, len(tokens) - length + 1, length)):
            yield (*self._prefix, *tokens[start : start + length])


def _take_in_rotation(
    by_text: Mapping[str, Iterator[PromptIds]], most: int | None
) -> dict[str, PromptIds]:
    """Take up to `most` distinct prompts, from one text after another, named after their texts."""
    prompts: dict[str, PromptIds] = {}
    seen = set()
    waiting = deque(by_text)
    while waiting and len(prompts) != most:
        name = waiting.popleft()
        prompt = next(by_text[name], None)
        if prompt is None:
            continue
        waiting.append(name)
        if prompt not in seen:
            seen.add(prompt)
            prompts[case_name(name, prompts)] = prompt
    return prompts


def spread_out(places: range) -> Iterator[int]:
    """Yield the middle, then the quarters, and so on, so that the first few cover all of a text.

    A book begins with its title, licence and contents, which are not like the rest of it.
    """
    parts = deque([places])
    while parts:
        if part := parts.popleft():
            middle = len(part) // 2
            yield part[middle]
            parts.append(part[:middle])
            parts.append(part[middle + 1 :])
