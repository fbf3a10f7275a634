"""Turns a request's prompt into tokens, and a reply's tokens into what a user reads."""

from typing import Any

from mlx_referee.completions import CompletionRequest, DeclinedError


def prompt_of(tokenizer: Any, request: CompletionRequest) -> list[int] | str:
    """A text stays a text, since the loop encodes it."""
    if not request.messages:
        return request.text or list(request.tokens)
    options: dict[str, Any] = {}
    if request.tools:
        options["tools"] = list(request.tools)
    if request.thinking is not None:
        options["enable_thinking"] = request.thinking
    messages = list(request.messages)
    return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options))


class ReplyReader:
    """Applies a request's stop strings to its reply, and parses that if it is asked to."""

    def __init__(self, tokenizer: Any, request: CompletionRequest) -> None:
        if request.stop_strings or request.parses:
            raise DeclinedError("it has no stop strings")
        self.is_stopped = False

    def read(self, token: int, text: str) -> str:
        """Take a token with its detokenized text, and return what the user gets of that."""
        return text

    def ending(self) -> dict[str, Any]:
        """Return the fields of an `Ending` that hold text."""
        return {}
