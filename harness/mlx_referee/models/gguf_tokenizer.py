"""Makes tokenizer.json and tokenizer_config.json of the vocabulary in a GGUF's metadata.

Each id decodes as in llama.cpp. A text may encode otherwise, since a GGUF only names its rule for
splitting one.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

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

from mlx_referee.formats.text import neutralise
from mlx_referee.models.gguf_header import GgufError, GgufMetadata, damaged

T = TypeVar("T")

MAX_TOKENS = 1_000_000
MAX_ADDED_TOKENS = 65_536
MAX_VOCABULARY_CHARACTERS = 16_000_000
_LONGEST_MERGED = 64
_BYTE_LEVEL = "gpt2"
_SENTENCEPIECE = "llama"
SPACE_MARK = "\u2581"

_NORMAL = 1
_SPECIAL_TYPES = (2, 3)  # unknown, and control
_ADDED_TYPES = (*_SPECIAL_TYPES, 4)  # and user-defined

_LIKE_GPT2 = ("default", "gpt-2", "phi-2", "mpt", "olmo")
_LIKE_GPT2_WITH_LONE_DIGITS = ("smollm", "starcoder", "refact", "command-r", "exaone")
_LIKE_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "tekken")
_LIKE_LLAMA3_WITH_LONE_DIGITS = ("qwen2", "qwen35", "deepseek-r1-qwen", "stablelm2", "tekken")
_USUAL_ENDS = (
    "</s>", "<EOT>", "<end_of_turn>", "<|call|>", "<|end_of_text|>", "<|endoftext|>", "<|end|>",
    "<|eom_id|>", "<|eot_id|>", "<|im_end|>", "<|return|>",
)  # fmt: skip


@dataclass(frozen=True)
class GgufVocabulary:
    metadata: GgufMetadata

    @cached_property
    def words(self) -> list[str]:
        words = self.metadata.list_of("tokenizer.ggml.tokens", str)
        if not words:
            raise GgufError("has no tokenizer. Name the file of a whole language model.")
        if len(words) > MAX_TOKENS or sum(map(len, words)) > MAX_VOCABULARY_CHARACTERS:
            raise damaged(
                f"its vocabulary is over the limit of {MAX_TOKENS:,} tokens, or of"
                f" {MAX_VOCABULARY_CHARACTERS:,} characters"
            )
        return [word or f"[EMPTY_{token}]" for token, word in enumerate(words)]  # as llama.cpp does

    @cached_property
    def ids(self) -> dict[str, int]:
        ids = {word: token for token, word in enumerate(self.words)}
        if len(ids) < len(self.words):
            raise damaged("its vocabulary has a token twice")
        return ids

    @cached_property
    def added(self) -> dict[str, bool]:
        """Say of each token that stands for its own text whether it is special."""
        types = self.for_each_token("token_type", _NORMAL)
        added = {
            word: token_type in _SPECIAL_TYPES
            for word, token_type in zip(self.words, types, strict=True)
            if token_type in _ADDED_TYPES
        }
        if len(added) > MAX_ADDED_TOKENS:
            raise damaged(f"its special tokens are over the limit of {MAX_ADDED_TOKENS:,}")
        return added

    def for_each_token(self, name: str, otherwise: T) -> list[T]:
        values = self.metadata.list_of(f"tokenizer.ggml.{name}", type(otherwise))
        if values and len(values) != len(self.words):
            raise damaged(f"tokenizer.ggml.{name} is not as long as its vocabulary")
        return values or [otherwise] * len(self.words)

    def flag(self, name: str, otherwise: bool) -> bool:
        value = self.metadata.get(f"tokenizer.ggml.{name}", bool)
        return otherwise if value is None else value

    def token_for(self, role: str) -> int | None:
        """An id outside the vocabulary is how some converters say that there is none."""
        token = self.metadata.get(f"tokenizer.ggml.{role}_token_id", int)
        return token if token is not None and 0 <= token < len(self.words) else None

    def word_for(self, role: str) -> str | None:
        token = self.token_for(role)
        return None if token is None else self.words[token]

    def stated_ends(self) -> list[int]:
        ends = [self.token_for(role) for role in ("eos", "eot", "eom")]
        ends += self.metadata.list_of("tokenizer.ggml.eos_token_ids", int)
        known = range(len(self.words))
        return [token for token in dict.fromkeys(ends) if token is not None and token in known]

    def usual_ends(self) -> list[int]:
        """Return those that llama.cpp knows by their text, so that converters leave them out."""
        return sorted(self.ids[word] for word in _USUAL_ENDS if word in self.added)


def tokenizer_json(vocabulary: GgufVocabulary) -> str:
    kind = vocabulary.metadata.get("tokenizer.ggml.model", str)
    rule = vocabulary.metadata.get("tokenizer.ggml.pre", str) or "default"
    if kind == _BYTE_LEVEL:
        tokenizer = _byte_level(vocabulary, rule)
    elif kind == _SENTENCEPIECE:
        tokenizer = _sentencepiece(vocabulary)
    else:
        raise GgufError(
            f"has a tokenizer of the kind {neutralise(repr(kind), 80)}. Only byte-level BPE"
            f" ({_BYTE_LEVEL}) and SentencePiece ({_SENTENCEPIECE}) can be read. Name another GGUF."
        )
    tokenizer.add_tokens(
        [
            AddedToken(word, special=is_special, normalized=False)
            for word, is_special in vocabulary.added.items()
        ]
    )
    bos = vocabulary.token_for("bos")
    usually_has_bos = kind == _SENTENCEPIECE or rule in _LIKE_LLAMA3
    if bos is not None and vocabulary.flag("add_bos_token", usually_has_bos):
        start = {"id": "start", "ids": [bos], "tokens": [vocabulary.words[bos]]}
        tokenizer.post_processor = processors.TemplateProcessing(
            single="start $A", pair="start $A start $B", special_tokens=[start]
        )
    return str(tokenizer.to_str())


def tokenizer_settings(vocabulary: GgufVocabulary) -> dict[str, Any]:
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "bos_token": vocabulary.word_for("bos"),
        "eos_token": vocabulary.word_for("eos"),
        "chat_template": _chat_templates(vocabulary.metadata),
    }
    return {name: value for name, value in settings.items() if value is not None}


def _chat_templates(metadata: GgufMetadata) -> str | list[dict[str, str]] | None:
    """Both llama.cpp and transformers take the one for tools, if tools are given."""
    default = metadata.get("tokenizer.chat_template", str)
    for_tools = metadata.get("tokenizer.chat_template.tool_use", str)
    if not (default and for_tools):
        return default
    return [{"name": "default", "template": default}, {"name": "tool_use", "template": for_tools}]


def _byte_level(vocabulary: GgufVocabulary, rule: str) -> Tokenizer:
    ids = vocabulary.ids
    merges = []
    for merge in vocabulary.metadata.list_of("tokenizer.ggml.merges", str):
        left, _, right = merge.partition(" ")
        if left in ids and right in ids and left + right in ids:
            merges.append((left, right))
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=rule in _LIKE_LLAMA3))
    tokenizer.pre_tokenizer = _splitter(rule)

    # The decoder would take the letters of an added token such as <é> for bytes.
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    spelled_in_bytes = [
        _replace_token(word, to_bytes.pre_tokenize_str(word)[0][0])
        for word in vocabulary.added
        if not word.isascii() and alphabet.issuperset(word)
    ]
    tokenizer.decoder = decoders.ByteLevel()
    if spelled_in_bytes:
        tokenizer.decoder = decoders.Sequence([*spelled_in_bytes, decoders.ByteLevel()])
    return tokenizer


def _splitter(rule: str) -> pre_tokenizers.PreTokenizer:
    """Take a rule that is not known for Llama 3's, which most of the newer ones are close to."""
    like_gpt2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if rule in _LIKE_GPT2:
        return like_gpt2
    if rule in _LIKE_GPT2_WITH_LONE_DIGITS:
        return pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), like_gpt2])
    pieces = (
        r"(?i:'(?:s|t|re|ve|m|ll|d))",
        r"[^\r\n\p{L}\p{N}]?\p{L}+",
        r"\p{N}" if rule in _LIKE_LLAMA3_WITH_LONE_DIGITS else r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    )
    split = pre_tokenizers.Split(Regex("|".join(pieces)), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([split, to_bytes])


def _sentencepiece(vocabulary: GgufVocabulary) -> Tokenizer:
    model = models.BPE(
        vocabulary.ids,
        _merges_by_score(vocabulary),
        unk_token=vocabulary.word_for("unknown"),
        byte_fallback=True,
    )
    marks_kept = [
        _replace_token(word.replace(SPACE_MARK, " "), word)
        for word in vocabulary.added
        if SPACE_MARK in word
    ]
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE_MARK)]
    decoding = [
        decoders.Replace(SPACE_MARK, " "),
        *marks_kept,
        decoders.ByteFallback(),
        decoders.Fuse(),
    ]
    if vocabulary.flag("add_space_prefix", True):
        encoding.insert(0, normalizers.Prepend(SPACE_MARK))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _merges_by_score(vocabulary: GgufVocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins first the two neighbours that make the token with the best score."""
    scores = vocabulary.for_each_token("scores", 0.0)
    ids = vocabulary.ids
    merges = []
    for word in sorted(ids, key=lambda word: -scores[ids[word]]):
        if len(word) > _LONGEST_MERGED or word in vocabulary.added:
            continue
        for cut in range(1, len(word)):
            if word[:cut] in ids and word[cut:] in ids:
                merges.append((word[:cut], word[cut:]))
    return merges


def _replace_token(word: str, replacement: str) -> decoders.Decoder:
    return decoders.Replace(Regex(rf"\A{re.escape(word)}\z"), replacement)
