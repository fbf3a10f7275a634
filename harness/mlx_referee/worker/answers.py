"""The role that gives our own answers about text. It uses transformers alone, and never mlx-lm."""

import sys
from typing import Any


class AnswersHost:
    """Holds several tokenizers. Each request names one by its folder."""

    def __init__(self) -> None:
        for name in ("torch", "torchvision"):  # transformers would spend seconds on them
            sys.modules[name] = None  # type: ignore[assignment]
        self._tokenizers: dict[str, Any] = {}

    def load(self, folder: str, trust_remote_code: bool) -> dict[str, Any] | str:
        """Return the facts of a tokenizer, or why it cannot be loaded."""
        from transformers import AutoTokenizer, PreTrainedTokenizerBase

        try:
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        except Exception as error:  # noqa: BLE001 - these libraries raise every kind, and bare ones
            return f"{type(error).__name__}: {str(error)[:500]}"
        self._tokenizers[folder] = tokenizer
        renderer = type(tokenizer).apply_chat_template
        has_own_renderer = renderer is not PreTrainedTokenizerBase.apply_chat_template
        return {
            "size": len(tokenizer),
            "bos": tokenizer.bos_token,
            "end_token": tokenizer.eos_token_id,
            "added": {str(word): token for token, word in tokenizer.added_tokens_decoder.items()},
            "renders_in_code": has_own_renderer or "chat_template_type" in tokenizer.init_kwargs,
        }

    def vocabulary(self, folder: str) -> dict[str, int]:
        return {str(word): token for word, token in self._tokenizers[folder].get_vocab().items()}

    def encode(self, folder: str, text: str, as_prompt: bool) -> list[int]:
        return list(self._tokenizers[folder].encode(text, add_special_tokens=as_prompt))

    def decodings(self, folder: str, tokens: list[int]) -> list[str]:
        """Decode exactly, then as the tokenizer does by default, then without special tokens."""
        decode = self._tokenizers[folder].decode
        return [
            decode(tokens, clean_up_tokenization_spaces=False),
            decode(tokens),
            decode(tokens, skip_special_tokens=True),
        ]

    def render(
        self, folder: str, messages: list[dict[str, Any]], options: dict[str, Any]
    ) -> str | None:
        """Apply the chat template. Return None if there is none, or if it refuses."""
        try:
            text = self._tokenizers[folder].apply_chat_template(messages, tokenize=False, **options)
        except Exception:  # noqa: BLE001 - a template is a program, and may raise anything
            return None
        return str(text)
