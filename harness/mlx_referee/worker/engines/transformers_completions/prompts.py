"""Turns a request into the tokens that it starts from, and those that end it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mlx_referee.completions import CompletionRequest, DeclinedError


@dataclass(frozen=True)
class EncodedRequest:
    index: int
    request: CompletionRequest
    prompt: list[int]
    end_tokens: list[int]


def encode_request(
    tokenizer: Any, model_end_tokens: Sequence[int], index: int, request: CompletionRequest
) -> EncodedRequest:
    if request.checkpoint_at:
        raise DeclinedError("it does not cache a part of a prompt on its own")
    if request.withdrawn_at:
        raise DeclinedError("it cannot be made to cancel a request at a given step")
    if request.parses and not getattr(tokenizer, "response_template", None):
        raise DeclinedError("its tokenizer has no response template")
    end_tokens = set(request.extra_end_tokens)
    if request.stops_at_end:
        end_tokens.update(model_end_tokens)
        if tokenizer.eos_token_id is not None:
            end_tokens.add(tokenizer.eos_token_id)
    return EncodedRequest(index, request, _prompt(tokenizer, request), sorted(end_tokens))


def _prompt(tokenizer: Any, request: CompletionRequest) -> list[int]:
    if request.text:
        return list(tokenizer(request.text)["input_ids"])
    if not request.messages:
        return list(request.tokens)
    options: dict[str, Any] = {}
    if request.tools:
        options["tools"] = list(request.tools)
    if request.thinking is not None:
        options["enable_thinking"] = request.thinking
    encoded = tokenizer.apply_chat_template(
        list(request.messages), add_generation_prompt=True, return_dict=True, **options
    )
    return list(encoded["input_ids"])
