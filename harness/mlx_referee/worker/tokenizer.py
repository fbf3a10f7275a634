"""The role that turns text into tokens and back, with the reference model's own tokenizer."""

import json
import sys
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

_CHARACTERS_A_TOKEN = 8
_UNSETTLED_TOKENS = 64
"""This many tokens before a cut in a text may differ from those of the whole text."""


class TokenizerHost:
    def load(
        self,
        reference: str,
        template_options: dict[str, Any] | None = None,
        assistant_prefix: str = "",
        trust_remote_code: bool = False,
    ) -> None:
        self.trust_remote_code = trust_remote_code
        self.reference = Path(reference)
        self.assistant_prefix = assistant_prefix
        # With thinking on, every answer would begin with the same token.
        self.template_options = {"enable_thinking": False, **(template_options or {})}

    @cached_property
    def tokenizer(self) -> Any:
        # transformers would spend seconds importing these, wherever they happen to be installed.
        for name in ("torch", "torchvision"):
            sys.modules[name] = None  # type: ignore[assignment]
        if find_spec("mlx") and find_spec("mlx_lm"):  # it has templates that checkpoints lack
            from mlx_lm.utils import load_tokenizer

            return load_tokenizer(self.reference, {"trust_remote_code": self.trust_remote_code})
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(
            self.reference, trust_remote_code=self.trust_remote_code
        )

    def fault(self) -> str:
        """Say why the tokenizer cannot serve, if it cannot. It tries a text of its own."""
        part = "tokenizer cannot be loaded"
        try:
            self.prefix()
            part = "chat template fails on a user's message"
            self._text([{"role": "user", "content": "Hello"}], plain="")
        except Exception as error:  # noqa: BLE001 - these libraries raise every kind, and bare ones
            return f"{part}: {type(error).__name__}: {str(error)[:500]}"
        return ""

    def special_tokens(self) -> list[int]:
        added = self.tokenizer.added_tokens_decoder
        special = {number for number, token in added.items() if token.special}
        return sorted(special.union(self.tokenizer.all_special_ids))

    def prefix(self) -> list[int]:
        """Return what the tokenizer puts before any text: a BOS token, or nothing."""
        bos = self.tokenizer.bos_token_id
        return [bos] if self.tokenizer.encode("a")[:1] == [bos] else []

    def stop_tokens(self) -> list[int]:
        stops = [self.tokenizer.eos_token_id, *self._mlx_lm_setting("eos_token_ids", ())]
        for path in (self.reference / "config.json", self.reference / "generation_config.json"):
            if not path.exists():
                continue
            named = json.loads(path.read_bytes()).get("eos_token_id")
            if isinstance(named, list):
                stops += named
            else:
                stops.append(named)
        return sorted({stop for stop in stops if stop is not None})

    def chat(self, questions: list[str], most: int | None = None) -> list[list[int]]:
        """Encode each question as a prompt.

        The template, the tokenizer or the text may add the BOS.
        """
        prompts = []
        for question in questions:
            asked = question.removeprefix(self.tokenizer.bos_token or "")
            messages = [{"role": "user", "content": asked}]
            prompts.append(self._prompt(messages, plain=f"{asked}\nAnswer:", most=most))
        return prompts

    def converse(
        self, conversations: list[list[dict[str, str]]], most: int | None = None
    ) -> list[list[int]]:
        """Encode each conversation as the prompt for the assistant's next message."""
        prompts = []
        for messages in conversations:
            lines = [f"{message['role']}: {message['content']}\n" for message in messages]
            prompts.append(self._prompt(messages, plain="".join(lines) + "assistant:", most=most))
        return prompts

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [self.tokenizer.encode(text, add_special_tokens=False) for text in texts]

    def encode_quickly(self, texts: list[str]) -> list[list[int]]:
        """Return the `prefix`, and then each text's tokens, without transformers if it can."""
        file = self.reference / "tokenizer.json"
        if not file.exists():
            return [self.prefix(), *self.encode(texts)]
        plain = Tokenizer.from_file(str(file))
        plain.no_truncation()
        plain.no_padding()
        framed = plain.encode("a")
        prefix = framed.ids[: framed.special_tokens_mask.index(0)]
        return [prefix, *(plain.encode(text, add_special_tokens=False).ids for text in texts)]

    def decode(self, sequences: list[list[int]]) -> list[str]:
        """Turn tokens into text.

        A run needs only this, so it does without transformers wherever it can.
        """
        file = self.reference / "tokenizer.json"
        if file.exists():
            plain = Tokenizer.from_file(str(file))  # it passes over an id that it does not know
            return [plain.decode(tokens, skip_special_tokens=False) for tokens in sequences]
        known = len(self.tokenizer)  # a worker may name any id at all
        texts = []
        for tokens in sequences:
            known_tokens = [token for token in tokens if token < known]
            texts.append(self.tokenizer.decode(known_tokens))
        return texts

    def _mlx_lm_setting(self, name: str, otherwise: Any) -> Any:
        """Read a setting that only mlx-lm's wrapper of a tokenizer has."""
        is_wrapped = hasattr(type(self.tokenizer), "detokenizer")
        return getattr(self.tokenizer, name) if is_wrapped else otherwise

    def _prompt(self, messages: list[dict[str, str]], plain: str, most: int | None) -> list[int]:
        """Return the prompt, or no tokens if the chat template raises on these messages."""
        bos = self.tokenizer.bos_token
        try:
            text = self._text(messages, plain) + self.assistant_prefix
        except Exception:  # noqa: BLE001 - a template is a program, and may raise anything
            return []
        prefix = [] if bos and text.startswith(bos) else self.prefix()
        return prefix + self._encode_up_to(text, most)

    def _encode_up_to(self, text: str, most: int | None) -> list[int]:
        """Encode a text, or only as much of it as shows that it has over `most` tokens."""
        if most is None:
            return self.encode([text])[0]
        enough = most + _UNSETTLED_TOKENS
        characters = _CHARACTERS_A_TOKEN * enough
        while True:
            (tokens,) = self.encode([text[:characters]])
            if len(tokens) > enough or characters >= len(text):
                return tokens[: most + 1]
            characters *= 2

    def _text(self, messages: list[dict[str, str]], plain: str) -> str:
        """Apply the chat template. `plain` serves a model that has no chat template."""
        if not (self.tokenizer.chat_template or self._mlx_lm_setting("has_chat_template", False)):
            return plain
        text: str = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False, **self.template_options
        )
        return text
