"""Finds which model types the imported mlx-lm has, and what each reads of a config."""

import copy
import dataclasses
import importlib
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import mlx_lm.models
import mlx_lm.utils

from mlx_referee.worker.miniatures.keys import ConfigKeys
from mlx_referee.worker.miniatures.tables import Config

_HAS_MODEL = re.compile(r"^class Model\b|^from \S+ import .*\bModel\b(?! as)", re.MULTILINE)


def architectures() -> list[str]:
    """List the model types from their source, since importing one may exit the process."""
    paths = sorted(path for folder in mlx_lm.models.__path__ for path in Path(folder).glob("*.py"))
    return [path.stem for path in paths if _HAS_MODEL.search(path.read_text(encoding="utf-8"))]


def resolve(model_type: str) -> str:
    return str(mlx_lm.utils.MODEL_REMAPPING.get(model_type, model_type))


def config_keys(model_type: str, config: Config | None) -> ConfigKeys:
    module = _module(model_type)  # mlx-lm's own look-up hides why an import failed
    arguments = mlx_lm.utils._get_classes(config)[1] if config else module.ModelArgs
    config = config or {}
    keys = _keys_of(arguments, config)
    if not keys.reads("text_config"):
        return ConfigKeys(text=keys) if "text_config" in config else keys
    text_config = config.get("text_config") or config
    text = _keys_of(_text_arguments(module, text_config), text_config)
    if config and "text_config" not in config:
        return text  # the language model's keys are at the top
    added = getattr(_parsed(arguments, config), "text_config", None)
    if isinstance(added, dict):
        required = [key for key in text.required if key not in added]
        text = ConfigKeys(required=required, defaults=text.defaults | added)
    return dataclasses.replace(keys, text=text)


def _module(model_type: str) -> ModuleType:
    return importlib.import_module(f"mlx_lm.models.{resolve(model_type)}")


def _text_arguments(module: ModuleType, text_config: Config) -> Any:
    """Find the dataclass that reads a wrapper's `text_config`, or None."""
    for model_class in module.Model.__mro__:
        for name, value in vars(sys.modules[model_class.__module__]).items():
            if name.startswith("Text") and dataclasses.is_dataclass(value):
                return value
    imported = [value for value in vars(module).values() if isinstance(value, ModuleType)]
    by_type = {each.__name__.rpartition(".")[2]: each for each in imported}
    named = by_type.get(resolve(text_config.get("model_type", "")))
    for each in [named, *imported]:
        if arguments := getattr(each, "ModelArgs", None):
            return arguments
    borrowed = [value for value in vars(module).values() if dataclasses.is_dataclass(value)]
    return next((each for each in borrowed if hasattr(each, "hidden_size")), None)


def _keys_of(arguments: Any, config: Config) -> ConfigKeys:
    required = []
    defaults = {}
    for each in dataclasses.fields(arguments) if arguments else ():
        if each.default is not dataclasses.MISSING:
            defaults[each.name] = each.default
        elif each.default_factory is not dataclasses.MISSING:
            defaults[each.name] = each.default_factory()
        elif each.name != "model_type":
            required.append(each.name)
    if layer_types := getattr(_parsed(arguments, config), "layer_types", None):
        defaults["layer_types"] = layer_types  # where the code has a pattern that no key states
    return ConfigKeys(required=required, defaults=defaults)


def _parsed(arguments: Any, config: Config) -> Any:
    try:
        return arguments.from_dict(copy.deepcopy(config))
    except Exception:  # noqa: BLE001  # building the model will say what is wrong
        return None
