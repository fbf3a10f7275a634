"""The role that turns text into tokens and back, with the reference model's own tokenizer."""

from typing import Any


class Handler:
    tokenizer: Any

    def load(self, reference: str) -> list[int]:
        """Returns the ids of the special tokens."""
        from transformers import AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(reference, trust_remote_code=False)
        added = self.tokenizer.added_tokens_decoder
        special = {number for number, token in added.items() if token.special}
        return sorted(special.union(self.tokenizer.all_special_ids))

    def prefix(self) -> list[int]:
        """What the tokenizer puts before any text: a BOS token, or nothing."""
        bos = self.tokenizer.bos_token_id
        return [bos] if self.tokenizer.encode("a")[:1] == [bos] else []

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [self.tokenizer.encode(text, add_special_tokens=False) for text in texts]

    def decode(self, sequences: list[list[int]]) -> list[str]:
        return [self.tokenizer.decode(tokens) for tokens in sequences]
