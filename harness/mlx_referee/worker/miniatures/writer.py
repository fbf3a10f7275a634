"""Takes a miniature from a model type or a config to its files."""

import copy
import importlib
from pathlib import Path
from typing import Literal, Protocol, cast

from mlx_referee.worker.miniatures.defaults import default_config
from mlx_referee.worker.miniatures.errors import MiniatureError, explained, unknown_type
from mlx_referee.worker.miniatures.keys import ConfigKeys
from mlx_referee.worker.miniatures.shrink import shrink
from mlx_referee.worker.miniatures.tables import ArchitectureFacts, Config, facts_of, rules
from mlx_referee.worker.miniatures.vocabulary import with_vocabulary

LibraryName = Literal["mlx-lm", "transformers"]
FLOAT_TYPES = ("bfloat16", "float16", "float32")


class MiniatureBuilder(Protocol):
    """The module that builds with one library."""

    def architectures(self) -> list[str]: ...

    def resolve(self, model_type: str) -> str:
        """Name the architecture that runs this model type."""

    def config_keys(self, model_type: str, config: Config | None) -> ConfigKeys: ...

    def write(self, config: Config, facts: ArchitectureFacts, out: Path, seed: int) -> None: ...


def architectures(library: LibraryName) -> list[str]:
    """List the model types that the imported library has."""
    return _builder(library).architectures()


def write_miniature(
    *,
    library: LibraryName,
    model_type: str,
    config: Config | None,
    vocabulary: int | None,
    out: Path,
    seed: int,
) -> None:
    """Write config.json and model.safetensors into `out`, or raise MiniatureError.

    `config` is a real model's, or None for one like the type's checkpoints. `vocabulary` is the
    miniature's, with pad 0, bos 1 and eos 2, or None to keep the config's tokens.
    """
    with explained(model_type, f"importing {library}"):
        builder = _builder(library)
        architecture = builder.resolve(model_type)
        if architecture not in builder.architectures():
            raise unknown_type(model_type, library, builder.architectures())
        if config is not None:
            config = _without_unwanted(copy.deepcopy(config) | {"model_type": model_type})
        keys = builder.config_keys(model_type, config)
    facts = facts_of(model_type, architecture)
    _refuse_the_impossible(model_type, facts, vocabulary)
    with explained(model_type, "shrinking its config"):
        if config is None:
            config = _without_unwanted(default_config(model_type, facts, keys))
            keys = builder.config_keys(model_type, config)
        if missing := keys.missing_from(config):
            raise MiniatureError(model_type, f"its config lacks {', '.join(missing)}")
        small = _with_float_type(shrink(config, keys, facts))
        if vocabulary is not None:
            small = with_vocabulary(small, keys, vocabulary)
    with explained(model_type, f"building it with {library}"):
        builder.write(small, facts, out, seed)


def _builder(library: LibraryName) -> MiniatureBuilder:
    name = "with_" + library.replace("-", "_")
    return cast(MiniatureBuilder, importlib.import_module(f"{__package__}.{name}"))


def _refuse_the_impossible(model_type: str, facts: ArchitectureFacts, size: int | None) -> None:
    if facts.packed:
        cause = "its weights are packed in a format of its own"
        raise MiniatureError(model_type, cause, "Give --model a real checkpoint.")
    if size is not None and size < facts.least_vocabulary:
        cause = f"its code names tokens, so it needs a vocabulary of {facts.least_vocabulary:,}"
        remedy = "Give `mini:` a folder that holds its config.json and its tokenizer."
        raise MiniatureError(model_type, cause, remedy)


def _without_unwanted(config: Config) -> Config:
    unwanted = rules("keys")["dropped"]
    kept = {key: value for key, value in config.items() if key not in unwanted}
    if isinstance(kept.get("text_config"), dict):
        kept["text_config"] = _without_unwanted(kept["text_config"])
    return kept


def _with_float_type(config: Config) -> Config:
    text = config.get("text_config") or {}
    named = [each.get(key) for each in (config, text) for key in ("dtype", "torch_dtype")]
    float_type = next((name for name in named if name in FLOAT_TYPES), FLOAT_TYPES[0])
    keys = {"dtype": float_type, "torch_dtype": float_type}
    if text:
        return config | keys | {"text_config": text | keys}
    return config | keys
