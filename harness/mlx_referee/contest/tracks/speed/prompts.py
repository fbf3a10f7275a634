"""Cuts a golden's prompts from all over the texts, and tokenizes little more than they need."""

from array import array
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

from mlx_referee.formats.golden import case_name
from mlx_referee.measure.excerpts import CHARACTERS_A_TOKEN, LONGEST_WORD, excerpt
from mlx_referee.measure.tokenizer import Tokenizer
from mlx_referee.progress import Progress

SMALL_CHARACTERS = 1 << 20
"""Texts of up to this much in all are tokenized whole, and give every prompt that they hold."""
Tokens = tuple[int, ...]
Prompts = dict[str, Tokens]


def cut_prompts(
    tokenizer: Tokenizer, texts: Mapping[str, str], length: int, wanted: int, progress: Progress
) -> Prompts:
    """Return distinct prompts that do not overlap: `wanted` or more, or all that there are."""
    cutter = _Cutter(tokenizer, length)
    characters = sum(map(len, texts.values()))
    most = None if characters <= SMALL_CHARACTERS else wanted
    prompts: Prompts = {}
    if characters > max(SMALL_CHARACTERS, wanted * cutter.excerpt_characters):
        sampled = {name: cutter.from_excerpts(name, text) for name, text in texts.items()}
        prompts = _named(sampled, most)
    if len(prompts) < wanted:  # excerpts waste text, so only the whole can show that it runs out
        whole = {name: cutter.from_whole(name, text) for name, text in texts.items()}
        prompts = _named(whole, most)
    for name, count in cutter.too_short.items():
        progress.warn(f"{name!a} is skipped: it has {count} of {cutter.size} tokens.")
    return prompts


class _Cutter:
    """Tokenizes a text only once a prompt is asked of it. `size` tokens of each prompt are text."""

    def __init__(self, tokenizer: Tokenizer, length: int) -> None:
        self._tokenizer = tokenizer
        self._prefix = tokenizer.prefix()
        self.size = max(length - len(self._prefix), 1)
        self.excerpt_characters = CHARACTERS_A_TOKEN * self.size + 2 * LONGEST_WORD
        self.too_short: dict[str, int] = {}

    def from_excerpts(self, name: str, text: str) -> Iterator[Tokens]:
        """Yield one prompt from each excerpt that is long enough."""
        if len(text) <= self.excerpt_characters:
            yield from self.from_whole(name, text)
            return
        for start in spread_out(range(0, len(text), self.excerpt_characters)):
            (tokens,) = self._tokenizer.encode([excerpt(text, start, self.excerpt_characters)])
            yield from islice(self._stretches(tokens), 1)

    def from_whole(self, name: str, text: str) -> Iterator[Tokens]:
        tokens = array("i")
        for start in range(0, len(text), SMALL_CHARACTERS):
            tokens.extend(self._tokenizer.encode([excerpt(text, start, SMALL_CHARACTERS)])[0])
        if len(tokens) < self.size:
            self.too_short[name] = len(tokens)
        yield from self._stretches(tokens)

    def _stretches(self, tokens: Sequence[int]) -> Iterator[Tokens]:
        for start in spread_out(range(0, len(tokens) - self.size + 1, self.size)):
            yield (*self._prefix, *tokens[start : start + self.size])


def _named(by_text: Mapping[str, Iterator[Tokens]], most: int | None) -> Prompts:
    """Take up to `most` distinct prompts, and name each after its text."""
    prompts: Prompts = {}
    seen = set()
    for name, prompt in _in_turn(by_text.items()):
        if prompt not in seen:
            seen.add(prompt)
            prompts[case_name(name, prompts)] = prompt
        if len(prompts) == most:
            break
    return prompts


def _in_turn(sources: Iterable[tuple[str, Iterator[Tokens]]]) -> Iterator[tuple[str, Tokens]]:
    waiting = deque(sources)
    while waiting:
        name, prompts = waiting.popleft()
        if (prompt := next(prompts, None)) is not None:
            yield name, prompt
            waiting.append((name, prompts))


def spread_out(places: range) -> Iterator[int]:
    """Yield the middle, then the quarters, and so on, so that the first few cover all of a text.

    A book begins with its title, licence and contents, which are not like the rest of it.
    """
    parts = deque([places])
    while parts:
        if part := parts.popleft():
            middle = len(part) // 2
            yield part[middle]
            parts += part[:middle], part[middle + 1 :]
