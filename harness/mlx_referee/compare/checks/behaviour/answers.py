"""Our own answers about text, from a checkpoint's tokenizer and template in a trusted worker."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from mlx_referee.completions import CompletionRequest

if TYPE_CHECKING:
    from mlx_referee.isolation.client import Worker

_SECONDS = 600


class TokenizerFacts(Struct, frozen=True, kw_only=True):
    size: int
    bos: str | None
    end_token: int | None
    added: dict[str, int]
    renders_in_code: bool
    """Whether code takes the chat template's place, so that we have no answer for messages."""


class UnreadableTokenizerError(Exception):
    """Plain transformers cannot load a tokenizer."""


class OwnAnswers:
    """The answers of the tokenizer in one folder."""

    def __init__(self, worker: "Worker", folder: Path, *, trust_remote_code: bool = False) -> None:
        self._worker = worker
        self._folder = folder
        facts = self._ask("load", TokenizerFacts | str, trust_remote_code=trust_remote_code)
        if isinstance(facts, str):
            raise UnreadableTokenizerError(facts)
        self.facts: TokenizerFacts = facts

    def vocabulary(self) -> dict[str, int]:
        vocabulary: dict[str, int] = self._ask("vocabulary", dict[str, int])
        return vocabulary

    def encode(self, text: str, *, as_prompt: bool = False) -> tuple[int, ...]:
        """A prompt also gets what the tokenizer puts around any text, such as a BOS token."""
        return tuple(self._ask("encode", list[int], text=text, as_prompt=as_prompt))

    def decodings(self, tokens: Sequence[int]) -> tuple[str, ...]:
        """Return each text that is right for the tokens. The first is the exact one."""
        return tuple(dict.fromkeys(self._ask("decodings", list[str], tokens=tokens)))

    def render(self, request: CompletionRequest, *, opens_a_reply: bool = True) -> str | None:
        """Apply the chat template. Return None if there is none, or if it refuses."""
        options: dict[str, Any] = {"add_generation_prompt": opens_a_reply}
        if opens_a_reply and request.messages[-1]["role"] == "assistant":
            options = {"continue_final_message": True}
        if request.tools:
            options["tools"] = request.tools
        if request.thinking is not None:
            options["enable_thinking"] = request.thinking
        text: str | None = self._ask(
            "render", str | None, messages=request.messages, options=options
        )
        return text

    def _ask(self, op: str, kind: Any, **arguments: Any) -> Any:
        return self._worker.call(op, kind, _SECONDS, folder=str(self._folder), **arguments)
