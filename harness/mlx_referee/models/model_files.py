"""Which of a model folder's files make the checkpoint, and what to do if it cannot be loaded."""

import re
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec

from mlx_referee.errors import UsageError
from mlx_referee.formats.input_warnings import listed, warn
from mlx_referee.formats.text import read_bytes

INDEX = "model.safetensors.index.json"
MAX_INDEX_BYTES = 64 << 20
_MAX_CONFIG_BYTES = 64 << 20
# What mlx-lm reads, less the Python files: a checkpoint's own code runs only if it is trusted.
_WEIGHTS = "model*.safetensors"
_WANTED = (_WEIGHTS, "*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt")
_TOKENIZERS = ("tokenizer.json", "tekken.json", "vocab.json", "vocab.txt", "*.model", "*.tiktoken")
_SHARD = re.compile(
    r"(?P<prefix>model.*-)(?P<number>[0-9]{1,5})(?P<suffix>-of-(?P<count>[0-9]{1,5})\.safetensors)"
)
_OTHER_WEIGHTS = {
    "adapter*": (
        "holds an adapter, not a whole model. Merge it into its base model, with `mlx_lm.fuse` or"
        " PEFT's merge_and_unload(), and name the result."
    ),
    "*.safetensors": (
        f"has no weights named {_WEIGHTS}, which is all that mlx-lm loads. Name a copy of the"
        " model that transformers or `mlx_lm.convert` saved."
    ),
    "*.bin": (
        "has only PyTorch .bin weights, which the referee never unpickles. Save them as safetensors"
        " with torch and transformers, by AutoModelForCausalLM.from_pretrained(OLD)"
        ".save_pretrained(NEW). Then copy the tokenizer's files to NEW, and name that folder."
    ),
    "*.gguf": (
        "has only GGUF weights. To compare servers on one of them, name its file, as"
        " FOLDER/FILE.gguf or owner/name/FILE.gguf, or its type, as owner/name:Q8_0. For anything"
        " else, name the safetensors model that they were made from."
    ),
    "snapshots": "is an entry of Hugging Face's cache. Name one of the folders in its snapshots/.",
}


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class _CodeSettings(msgspec.Struct):
    model_file: object = None


def is_wanted(name: str, *, with_code: bool = False) -> bool:
    """Say whether a file of this name belongs in a checkpoint."""
    if "/" in name or name.startswith("."):
        return False
    return _any_match([name], _WANTED) or (with_code and name.endswith(".py"))


def is_about_weights(name: str) -> bool:
    """Say whether a checkpoint's file holds weights, or is an index of some."""
    return _any_match([name], [_WEIGHTS, "*.index.json"])


def has_tokenizer(names: Collection[str]) -> bool:
    return _any_match(names, _TOKENIZERS)


def needs_remote_code(files: Mapping[str, Path]) -> bool:
    """Say whether the files show that the model cannot be loaded without its own code.

    Whether transformers has a class for a tokenizer with an `auto_map` shows only as it loads.
    """
    content = read_bytes(files["config.json"], _MAX_CONFIG_BYTES)
    try:
        return msgspec.json.decode(content, type=_CodeSettings).model_file is not None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return False  # a broken config.json is reported where its settings are read


def require_config(names: Collection[str], where: object) -> None:
    if "config.json" not in names and _any_match(names, ["*.gguf"]):
        raise UsageError(f"{where}: {_OTHER_WEIGHTS['*.gguf']}")
    if "config.json" not in names:
        raise UsageError(f"{where}: has no config.json. Copy it from the original model.")


def require_model(names: Collection[str], where: object) -> None:
    """Refuse a folder with these entries, if it lacks weights, settings or a tokenizer."""
    if not _any_match(names, [_WEIGHTS]):
        raise UsageError(f"{where}: {_why_no_weights(names)}")
    require_config(names, where)
    if not has_tokenizer(names):
        raise UsageError(
            f"{where}: has no tokenizer. Copy tokenizer.json and tokenizer_config.json, and any"
            " chat_template.jinja, from the model that this one was made from."
        )


def _why_no_weights(names: Collection[str]) -> str:
    for pattern, explanation in _OTHER_WEIGHTS.items():
        if _any_match(names, [pattern]):
            return explanation
    lacks = f"no {_WEIGHTS}" if "config.json" in names else f"no config.json and no {_WEIGHTS}"
    return f"has {lacks}. Name the folder that holds the whole model."


def stray_weights(names: Collection[str], index: Path | None, where: object) -> set[str]:
    """Return the weight files that are no part of the model, and refuse a missing shard.

    mlx-lm loads every one that it finds, so a stray file would overwrite weights at random.
    """
    present = {name for name in names if fnmatchcase(name, _WEIGHTS)}
    needed = _weights_in_index(index) if index else set()
    if present.isdisjoint(needed):  # converted models often keep the original's index
        needed = _weights_implied_by_names(present, where)
    if missing := sorted(needed - present):
        raise UsageError(f"{where}: lacks the shard {listed(missing)}. Download the model again.")
    strays = present - needed
    if strays:
        warn(f"{where}: left out {listed(sorted(strays))}, which {INDEX} does not list.")
    return strays


def _weights_in_index(index: Path) -> set[str]:
    try:
        content = read_bytes(index, MAX_INDEX_BYTES)
        weight_map = msgspec.json.decode(content, type=_Index).weight_map
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise UsageError(f"{index}: has no readable weight_map. Download it again.") from None
    return {name for name in weight_map.values() if fnmatchcase(name, _WEIGHTS)}


def _weights_implied_by_names(present: set[str], where: object) -> set[str]:
    """Return the files that a model with no index needs. A shard's name says how many there are."""
    matches = [_SHARD.fullmatch(name) for name in sorted(present)]
    shards = [match for match in matches if match is not None]
    sets_of_weights = len({(shard["prefix"], shard["suffix"]) for shard in shards})
    if "model.safetensors" in present:
        sets_of_weights += 1
    if sets_of_weights > 1:
        raise UsageError(
            f"{where}: has more than one set of weights, and no {INDEX} that lists one of them."
            f" Remove the files that do not belong: it has {listed(sorted(present))}."
        )
    if not shards:
        return present
    return present | _whole_set(shards[0])


def _whole_set(lowest_shard: re.Match[str]) -> set[str]:
    """Name every shard of a set, from the lowest one that is present."""
    prefix = lowest_shard["prefix"]
    suffix = lowest_shard["suffix"]
    digits = len(lowest_shard["number"])
    first = min(int(lowest_shard["number"]), 1)  # gpt-oss counts from 0
    numbers = range(first, first + int(lowest_shard["count"]))
    return {f"{prefix}{number:0{digits}}{suffix}" for number in numbers}


def _any_match(names: Collection[str], patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)
