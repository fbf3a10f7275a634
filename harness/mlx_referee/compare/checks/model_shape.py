"""Reads from a model's files what decides the lengths and kinds of its cases."""

import re
from dataclasses import dataclass
from pathlib import Path

from mlx_referee.formats.settings import CONTEXT_SETTINGS, config_setting
from mlx_referee.models.gguf_model import gguf_type

_WINDOW_SETTINGS = ("sliding_window", "sliding_window_size", "attention_chunk_size", "window_size")
_LEAST_WINDOW = 8
_ANY_CONTEXT = 1 << 20
_ANY_VOCABULARY = 256
_MOST_HEADER_BYTES = 1 << 27
_WEIGHTS = "model*.safetensors"
_HALF_TYPES = {b"BF16": "bfloat16", b"F16": "float16"}

# These settings lie at various depths, and under several names.
_EXPERTS = re.compile(r'expert\w*":\s*\[?\s*[1-9]')
_SPARSE_INDEX = re.compile(r'(index_topk|topk_blocks)":\s*[1-9]')
_SWITCHING_ROPE = re.compile(r'"(longrope|su)"')
_NAMES_FLOAT32 = re.compile(r'dtype":\s*"float32"')
_ORIGINAL_CONTEXT = re.compile(r'"original_max_position_embeddings":\s*([0-9]+)')


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    vocabulary: int
    context: int
    window: int | None
    rope_switch: int | None
    """The length from which its RoPE changes for the whole text, so that no cache can agree."""
    has_experts: bool
    has_sparse_index: bool
    has_16_bits: bool


def read_shape(folder: Path) -> ModelShape:
    config = folder / "config.json"
    text = config.read_text(encoding="utf-8", errors="replace")
    context = config_setting(config, *CONTEXT_SETTINGS) or 0
    if context <= 0:
        context = _ANY_CONTEXT
    window = config_setting(config, *_WINDOW_SETTINGS) or 0
    original = _ORIGINAL_CONTEXT.search(text) if _SWITCHING_ROPE.search(text) else None
    return ModelShape(
        vocabulary=config_setting(config, "vocab_size") or _ANY_VOCABULARY,
        context=context,
        window=window if _LEAST_WINDOW <= window < context else None,
        rope_switch=int(original[1]) if original else None,
        has_experts=bool(_EXPERTS.search(text)),
        has_sparse_index=bool(_SPARSE_INDEX.search(text)),
        has_16_bits=_is_stored_in_16_bits(folder),
    )


def _is_stored_in_16_bits(folder: Path) -> bool:
    """Read it from the weights' header, since many a config.json names no type, or another."""
    config = folder / "config.json"
    if stored_as := gguf_type(config):
        return stored_as != "F32"  # a quantised type has 16-bit scales
    if not any(folder.glob(_WEIGHTS)):  # a server elsewhere has them
        return not _NAMES_FLOAT32.search(config.read_text(encoding="utf-8", errors="replace"))
    return half_type(folder) is not None


def half_type(folder: Path) -> str | None:
    """Name the type of 16 bits that its first file of weights has, if any."""
    weights = min(folder.glob(_WEIGHTS), default=None)
    if weights is None:
        return None
    with weights.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = file.read(min(length, _MOST_HEADER_BYTES))
    found = re.search(rb'"dtype":\s*"(B?F16)"', header)
    return _HALF_TYPES[found[1]] if found else None
