"""Writes small tokenizers of the kinds that real checkpoints have."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

VOCABULARY = 512
"""Pad is 0, BOS is 1 and the end token is 2."""
FIRST_TOKENS = ("<pad>", "<s>", "</s>")

TokenizerKind = Literal["byte-level", "wrapped byte-level", "SentencePiece", "bare SentencePiece"]
"""A wrapped decoder is in a sequence of one, so an engine has no fast detokenizer for it. A bare
SentencePiece tokenizer puts no space before a text, and strips none."""

_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
_LUMP = r"[\s\S]{1,12}"
_SPACE = "▁"
_PRINTABLE_BYTES = (*range(33, 127), *range(161, 173), *range(174, 256))
_OTHER_BYTES = [byte for byte in range(256) if byte not in _PRINTABLE_BYTES]
_BYTE_LETTERS = {byte: chr(byte) for byte in _PRINTABLE_BYTES} | {
    byte: chr(256 + index) for index, byte in enumerate(_OTHER_BYTES)
}


def write_small_tokenizer(folder: Path) -> None:
    """Write the one that miniatures and the samplers' stand-in get. It is byte-level."""
    words = [*FIRST_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = _byte_level(_numbered(words))
    tokenizer.add_special_tokens(list(FIRST_TOKENS))
    _save(folder, tokenizer, chat_template=_TEMPLATE)


def write_tokenizer(
    folder: Path,
    kind: TokenizerKind,
    *,
    special: Sequence[str] = (),
    words: Sequence[bytes] = (),
    added: Sequence[str] = (),
    **settings: Any,
) -> None:
    """Number `FIRST_TOKENS`, `special` and `words` in that order, and then all else.

    `added` tokens are not special. `settings` go into tokenizer_config.json.
    """
    is_byte_level = "byte-level" in kind
    spell = _in_byte_letters if is_byte_level else _in_sentence_pieces
    spelt = [spell(word) for word in (*words, *(bytes([byte]) for byte in range(256)))]
    vocabulary = _numbered([*FIRST_TOKENS, *special, *spelt, *added])
    if is_byte_level:
        tokenizer = _byte_level(vocabulary, whole_words=True)
    else:
        tokenizer = _sentence_piece(vocabulary, adds_a_space=kind == "SentencePiece")
    if kind == "wrapped byte-level":
        tokenizer.decoder = decoders.Sequence([decoders.ByteLevel()])
    tokenizer.add_special_tokens([*FIRST_TOKENS, *special])
    tokenizer.add_tokens([AddedToken(word, normalized=False) for word in added])
    _save(folder, tokenizer, **settings)


def write_lumpy_tokenizer(
    folder: Path, markers: Sequence[str], texts: Sequence[str], **settings: Any
) -> None:
    """Write a byte-level one that needs few tokens for these texts, and one for each marker.

    What lies between markers is cut into lumps of equal length, wherever its words end.
    """
    any_marker = "|".join(map(re.escape, ("</s>", *sorted(markers, key=len, reverse=True))))
    parts = [part for text in texts for part in re.split(any_marker, text)]
    lumps = [_in_byte_letters(lump.encode()) for part in parts for lump in re.findall(_LUMP, part)]
    words = [*FIRST_TOKENS, *markers, *_BYTE_LETTERS.values(), *lumps]
    tokenizer = _byte_level(_numbered(words), whole_words=True)
    in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    in_lumps = pre_tokenizers.Split(Regex(_LUMP), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([in_lumps, in_bytes])
    tokenizer.add_special_tokens(list(FIRST_TOKENS))
    tokenizer.add_tokens(list(markers))
    _save(folder, tokenizer, **settings)


def _in_byte_letters(word: bytes) -> str:
    return "".join(_BYTE_LETTERS[byte] for byte in word)


def _in_sentence_pieces(word: bytes) -> str:
    if len(word) == 1 and not 32 <= word[0] < 127:
        return f"<0x{word[0]:02X}>"
    return word.decode().replace(" ", _SPACE)


def _numbered(words: Sequence[str]) -> dict[str, int]:
    """Give each word an id, and fill the rest of the vocabulary."""
    distinct = list(dict.fromkeys(words))
    if len(distinct) > VOCABULARY:
        raise ValueError(f"{len(distinct)} words do not fit in a vocabulary of {VOCABULARY}.")
    distinct += [f"w{number}" for number in range(VOCABULARY - len(distinct))]
    return {word: index for index, word in enumerate(distinct)}


def _byte_level(vocabulary: dict[str, int], whole_words: bool = False) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=whole_words))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentence_piece(vocabulary: dict[str, int], adds_a_space: bool) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True, ignore_merges=True))
    encoding: list[Any] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_a_space:
        encoding.insert(0, normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", 1, 0))
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(_SPACE, "merged_with_next")
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _save(folder: Path, tokenizer: Tokenizer, **settings: Any) -> None:
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": "<pad>",
        "bos_token": "<s>",
        "eos_token": "</s>",
        **settings,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
