"""Turns what was generated into what a user reads, and says why it ended."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from msgspec import structs

from mlx_referee.completions import Ending, FinishReason
from mlx_referee.worker.engines.transformers_completions.prompts import EncodedRequest
from mlx_referee.worker.engines.transformers_completions.streaming import Transcript


def is_stopped(tokenizer: Any, encoded: EncodedRequest, tokens: Sequence[int]) -> bool:
    """Say whether the last token is an end token, or completes a stop string."""
    if tokens and tokens[-1] in encoded.end_tokens:
        return True
    return _stop_string_start(tokenizer, encoded, tokens) is not None


def readable(tokenizer: Any, encoded: EncodedRequest, transcript: Transcript) -> Transcript:
    """transformers leaves a stop string in the text, for its caller to cut off."""
    if encoded.request.parses:  # the ending has the text
        return replace(transcript, texts=[""] * len(transcript.texts), rest="")
    room = _stop_string_start(tokenizer, encoded, transcript.tokens)
    if room is None:
        return transcript
    texts = []
    for text in transcript.texts:
        texts.append(text[:room])
        room -= len(texts[-1])
    return replace(transcript, texts=texts, rest=transcript.rest[:room])


def make_ending(
    tokenizer: Any, encoded: EncodedRequest, transcript: Transcript, cached_tokens: int = 0
) -> Ending:
    request = encoded.request
    ending = Ending(
        request=encoded.index,
        reason=_reason(tokenizer, encoded, transcript.tokens),
        text=transcript.rest,
        prompt=None if request.tokens else tuple(encoded.prompt),
        cached_tokens=cached_tokens,
    )
    if not request.parses:
        return ending
    message = tokenizer.parse_response(
        transcript.tokens, prefix=encoded.prompt, tools=list(request.tools) or None
    )
    return structs.replace(
        ending,
        text=message.get("content") or "",
        reasoning=message.get("reasoning_content") or message.get("thinking") or "",
        tool_calls=tuple(call.get("function", call) for call in message.get("tool_calls") or ()),
    )


def _reason(tokenizer: Any, encoded: EncodedRequest, tokens: Sequence[int]) -> FinishReason:
    """`generate` gives none, so this is what a caller can tell from the tokens."""
    if is_stopped(tokenizer, encoded, tokens):
        return "stop"
    if len(tokens) >= encoded.request.max_tokens:
        return "length"
    return "cancelled" if len(tokens) == encoded.request.leaves_after else "stop"


def _stop_string_start(
    tokenizer: Any, encoded: EncodedRequest, tokens: Sequence[int]
) -> int | None:
    """Find the stop string that the last token completes. One that was passed over stays."""
    stop_strings = encoded.request.stop_strings
    if not stop_strings:
        return None
    before = tokenizer.decode(tokens[:-1])
    if any(string in before for string in stop_strings):
        return None
    text = tokenizer.decode(tokens)
    return min((text.index(string) for string in stop_strings if string in text), default=None)
