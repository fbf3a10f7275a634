"""Keeps track of what may be in a server's prefix cache, which no request can see or empty."""

from collections.abc import Sequence

from mlx_referee.completions import CompletionRequest

_ENTRIES = 10
"""So many other prompts push everything out of mlx_lm.server's cache, and out of Ollama's slots."""
_OPENING_TOKENS = 4


class KnownPrefixes:
    def __init__(self) -> None:
        self._openings: set[tuple[int, ...]] = set()
        self._sequences: set[int] = set()
        self._others = 0

    def add(self, prompt: Sequence[int], reply: Sequence[int]) -> None:
        if prompt:
            self._openings.add(tuple(prompt[:_OPENING_TOKENS]))
            self._sequences |= {hash(tuple(prompt[:-1])), hash((*prompt, *reply))}

    def would_serve(self, requests: Sequence[CompletionRequest]) -> bool:
        return any(request.tokens[:_OPENING_TOKENS] in self._openings for request in requests)

    def holds_exactly(self, prompt: Sequence[int]) -> bool:
        """Say whether this is an earlier prompt with its whole reply, or less its last token."""
        return hash(tuple(prompt)) in self._sequences

    def requests_that_empty_it(self) -> list[CompletionRequest]:
        self._openings.clear()
        self._sequences.clear()
        numbers = range(self._others, self._others + _ENTRIES)
        self._others = numbers.stop
        prompts = [f"{chr(ord('A') + number % 26)}{number}" for number in numbers]
        return [CompletionRequest(text=text, max_tokens=2, stops_at_end=True) for text in prompts]
