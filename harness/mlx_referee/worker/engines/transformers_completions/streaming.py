"""Collects a reply's text as transformers' own streamer releases it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import TextStreamer


@dataclass
class Transcript:
    """The first three have an item for each token."""

    tokens: list[int] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    from_draft: list[bool] = field(default_factory=list)
    rest: str = ""
    """The text that came after the last token."""


class TranscribingStreamer(TextStreamer):  # type: ignore[misc]
    def __init__(self, tokenizer: Any, end_tokens: Sequence[int]) -> None:
        super().__init__(tokenizer, skip_prompt=True)
        self.transcript = Transcript()
        self._end_tokens = end_tokens
        self._has_seen_prompt = False

    def put(self, value: Any) -> None:
        """Take the prompt, or a token with any drafted ones that were accepted before it."""
        if not self._has_seen_prompt:
            self._has_seen_prompt = True
            super().put(value)
            return
        tokens = value.reshape(-1).tolist()
        self.transcript.tokens += tokens
        self.transcript.texts += [""] * len(tokens)
        self.transcript.from_draft += [True] * (len(tokens) - 1) + [False]
        if shown := [token for token in tokens if token not in self._end_tokens]:
            super().put(torch.tensor(shown))

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if stream_end or not self.transcript.texts:
            self.transcript.rest += text
        else:
            self.transcript.texts[-1] += text


def streamed(tokenizer: Any, end_tokens: Sequence[int], tokens: Sequence[int]) -> Transcript:
    """Stream a row of a batch afterwards, since a TextStreamer takes only one."""
    streamer = TranscribingStreamer(tokenizer, end_tokens)
    streamer.put(torch.tensor([[0]]))
    for token in tokens:
        streamer.put(torch.tensor([token]))
    streamer.end()
    return streamer.transcript


def decoded(tokenizer: Any, end_tokens: Sequence[int], tokens: Sequence[int]) -> Transcript:
    """Decode a whole reply at once."""
    return Transcript(
        tokens=list(tokens),
        texts=[""] * len(tokens),
        from_draft=[False] * len(tokens),
        rest=tokenizer.decode([token for token in tokens if token not in end_tokens]),
    )
