"""Makes a GGUF look like a model's folder: its files, and small ones made of its metadata."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from mlx_referee.errors import UsageError
from mlx_referee.models.gguf_header import GgufError, GgufHeader, GgufMetadata, damaged
from mlx_referee.models.gguf_tokenizer import GgufVocabulary, tokenizer_json, tokenizer_settings
from mlx_referee.storage.cache import cache_area, use_entry
from mlx_referee.storage.files import write_atomically
from mlx_referee.storage.trees import digest_of, files_digest

_DERIVED = ("config.json", "tokenizer.json", "tokenizer_config.json")
_DERIVATION = 1
"""Raise it with any change to what the derived files hold, since they are cached."""
_USUAL_ENDS = "gguf_usual_end_token_ids"
_FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_ARCHITECTURE = re.compile(r"[\w.-]{1,64}", re.ASCII)
_SHAPE_KEYS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "max_position_embeddings": "context_length",
    "sliding_window": "attention.sliding_window",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
}


def weight_names(parts: int) -> list[str]:
    """Name a GGUF's files in a model's folder. llama.cpp finds the later parts by their names."""
    if parts == 1:
        return ["model.gguf"]
    return [f"model-{number:05}-of-{parts:05}.gguf" for number in range(1, parts + 1)]


def gguf_file(folder: Path) -> Path | None:
    """Return the file to give a server, if a model's folder has a GGUF."""
    return min(folder.glob("model*.gguf"), default=None)


def gguf_type(config: Path) -> str | None:
    """Return the weights' type, such as Q8_0, if this config.json was derived from a GGUF."""
    name = _setting(config, "gguf_type")
    return name if isinstance(name, str) else None


def usual_end_tokens(config: Path) -> list[int]:
    """Return the tokens at which llama.cpp stops, whether or not the GGUF names them."""
    tokens = _setting(config, _USUAL_ENDS)
    return tokens if isinstance(tokens, list) else []


def _setting(config: Path, name: str) -> object:
    with suppress(OSError, ValueError, AttributeError, RecursionError):
        return json.loads(config.read_bytes()).get(name)
    return None


@contextmanager
def faults_of(where: object) -> Iterator[None]:
    """Put a file's name before what is wrong with it."""
    try:
        yield
    except GgufError as error:
        raise UsageError(f"{where}: {error}") from None


def derived_files(
    digests: Sequence[str], read_headers: Callable[[], Sequence[GgufHeader]]
) -> dict[str, Path]:
    """Return the config and the tokenizer of the GGUF whose parts have these digests."""
    entry = cache_area("models") / f"gguf-{digest_of([_DERIVATION, *digests])}"
    use_entry("models", entry)
    files = {name: entry / name for name in _DERIVED}
    checksum = entry / "sha256"
    with FileLock(entry / "lock"):
        with suppress(FileNotFoundError):
            if checksum.read_bytes() == files_digest(files).encode():
                return files
        for name, text in _derive(read_headers()).items():
            write_atomically(files[name], text.encode())
        write_atomically(checksum, files_digest(files).encode())
    return files


def require_every_part(headers: Sequence[GgufHeader]) -> None:
    for number, header in enumerate(headers):
        parts = header.metadata.get("split.count", int) or 1
        own_number = header.metadata.get("split.no", int) or 0
        if parts != len(headers) or own_number != number:
            raise GgufError(
                f"holds part {own_number + 1} of {parts} where part {number + 1} of {len(headers)}"
                " belongs. Keep all of its parts in one folder, under their original names."
            )


def _derive(headers: Sequence[GgufHeader]) -> dict[str, str]:
    metadata = headers[0].metadata
    vocabulary = GgufVocabulary(metadata)
    tokens = {
        "vocab_size": len(vocabulary.words),
        "bos_token_id": vocabulary.token_for("bos"),
        "eos_token_id": vocabulary.stated_ends() or None,
        _USUAL_ENDS: vocabulary.usual_ends(),
    }
    return {
        "config.json": json.dumps(_shape(metadata) | tokens | _precision(headers), indent=2),
        "tokenizer.json": tokenizer_json(vocabulary),
        "tokenizer_config.json": json.dumps(tokenizer_settings(vocabulary), indent=2),
    }


def _shape(metadata: GgufMetadata) -> dict[str, Any]:
    architecture = metadata.get("general.architecture", str) or ""
    if not _ARCHITECTURE.fullmatch(architecture):
        raise damaged("it names no architecture")
    # For a type that it knows, transformers may put a tokenizer of its own in the place of ours.
    shape: dict[str, Any] = {"model_type": f"gguf_{architecture}"}
    for name, key in _SHAPE_KEYS.items():
        size = _largest(metadata, f"{architecture}.{key}")
        if size > 0:
            shape[name] = size
    return shape


def _largest(metadata: GgufMetadata, key: str) -> int:
    """Some models have a value for each layer."""
    if isinstance(metadata.values.get(key), list):
        return max(metadata.list_of(key, int), default=0)
    return metadata.get(key, int) or 0


def _precision(headers: Sequence[GgufHeader]) -> dict[str, Any]:
    weights_by_type = sum((header.weights_by_type for header in headers), Counter[str]())
    if not weights_by_type:
        raise GgufError("has no weights. Name the file of a whole language model.")
    commonest = max(weights_by_type, key=weights_by_type.__getitem__)
    stored_bits = 8 * sum(header.tensor_bytes for header in headers)
    precision = {"gguf_type": commonest, "gguf_bits": stored_bits / weights_by_type.total()}
    if commonest in _FLOAT_TYPES:
        return precision | {"dtype": _FLOAT_TYPES[commonest]}
    return precision | {"gguf_type": _stated_mix(headers[0].metadata) or commonest}


def _stated_mix(metadata: GgufMetadata) -> str | None:
    """Return a name such as Q4_K_M, which stands for a mix of quantised types."""
    import gguf  # it is slow to import, and most commands have no use for it

    stated = metadata.get("general.file_type", int)
    names = {each.value: each.name for each in gguf.LlamaFileType}
    _, _, name = names.get(stated or 0, "").partition("MOSTLY_")
    return name if name and name not in _FLOAT_TYPES else None
