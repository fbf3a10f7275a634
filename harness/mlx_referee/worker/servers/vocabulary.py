"""Turns tokens into text and back, for a server that takes or gives only text."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from tokenizers import Tokenizer

_PLAIN = re.compile(r"(?!<0x)[Ġ▁ -~]*")
"""A token with such a name is ASCII."""
_NO_CHARACTER = "\ufffd"
_ANCHOR = "a"
"""A token is decoded after this, since some tokenizers drop a space at the start of a text."""


class Vocabulary:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._anchor = self._encode(_ANCHOR)
        self._ids_of_pieces: dict[str, list[int]] = {}
        self.end_tokens = self._read_end_tokens()

    def prompt_text(self, tokens: Sequence[int]) -> str:
        """Leave out what a server puts before any text, such as a BOS token."""
        framed = self._tokenizer.encode(_ANCHOR)
        prefix = framed.ids[: framed.special_tokens_mask.index(0)]
        if list(tokens[: len(prefix)]) == prefix and len(tokens) > len(prefix):
            tokens = tokens[len(prefix) :]
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=False))

    def survives_as_text(self, tokens: Sequence[int], last: int) -> bool:
        """Say whether a server that is sent these tokens' text will find the `last` in it."""
        again = self._tokenizer.encode(self.prompt_text(tokens)).ids
        return list(again[-last:]) == list(tokens[-last:])

    def text_of(self, tokens: Sequence[int]) -> str:
        """Return the text that these tokens add to a reply."""
        text = self._tokenizer.decode([*self._anchor, *tokens], skip_special_tokens=False)
        return str(text).removeprefix(_ANCHOR)

    def is_whole(self, token: int) -> bool:
        """Say whether a token's text has no part of a character in it."""
        return _NO_CHARACTER not in self.text_of([token])

    def special_tokens(self) -> list[int]:
        added = self._tokenizer.get_added_tokens_decoder()
        return [*self.end_tokens, *(token for token, entry in added.items() if entry.special)]

    def parts_of_characters(self) -> list[int]:
        vocabulary = self._tokenizer.get_vocab()
        suspects = [token for name, token in vocabulary.items() if not _PLAIN.fullmatch(name)]
        return [token for token in suspects if not self.is_whole(token)]

    def tokens_of(self, piece: str) -> list[int]:
        """Return the tokens of a piece of a reply, which is usually one token's text."""
        if piece not in self._ids_of_pieces:
            ids = self._encode(piece)
            if self.text_of(ids) == f" {piece}":  # SentencePiece puts a space before a text
                ids = self._encode(f"\n{piece}")[len(self._encode("\n")) :] or ids[1:]
            self._ids_of_pieces[piece] = ids
        return self._ids_of_pieces[piece]

    def id_of(self, text: str) -> int | None:
        """Find the one token that has this text. Parts of characters cannot be told apart."""
        return self._by_text.get(text)

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    @cached_property
    def _by_text(self) -> dict[str, int]:
        ids = sorted(self._tokenizer.get_vocab().values())
        pairs = [[*self._anchor, token] for token in ids]
        texts = self._tokenizer.decode_batch(pairs, skip_special_tokens=False)
        found = {text.removeprefix(_ANCHOR): token for text, token in zip(texts, ids, strict=True)}
        return {text: token for text, token in found.items() if text and _NO_CHARACTER not in text}

    def _read_end_tokens(self) -> list[int]:
        """The first is the one that ends a turn."""
        ends = []
        for name in ("tokenizer_config.json", "generation_config.json", "config.json"):
            path = self._folder / name
            settings = json.loads(path.read_bytes()) if path.exists() else {}
            if isinstance(text := settings.get("eos_token"), str):
                ends.append(self._tokenizer.token_to_id(text))
            named = settings.get("eos_token_id")
            ends += named if isinstance(named, list) else [named]
        return [token for token in dict.fromkeys(ends) if token is not None]
