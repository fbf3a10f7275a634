"""Builds a miniature from mlx-lm's own classes, in whichever version is imported."""

import dataclasses
import importlib
import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx_lm.utils
import numpy as np
from mlx.utils import tree_flatten

from mlx_referee.worker.miniatures.defaults import ConfigKeys
from mlx_referee.worker.miniatures.errors import MiniatureError
from mlx_referee.worker.miniatures.tables import Config, facts_of
from mlx_referee.worker.miniatures.weights import Floats, Weights, WeightSlot, draw_weights

_HAS_MODEL = re.compile(r"^class Model\b|^from \.\w+ import .*\bModel\b(?! as)", re.MULTILINE)


def architectures() -> list[str]:
    """List the model types from their source, since importing one may exit the process."""
    folder = Path(mlx_lm.utils.__file__).with_name("models")
    paths = sorted(folder.glob("*.py"))
    return [path.stem for path in paths if _HAS_MODEL.search(path.read_text(encoding="utf-8"))]


def resolve(model_type: str) -> str:
    return str(mlx_lm.utils.MODEL_REMAPPING.get(model_type, model_type))


def config_keys(model_type: str, config: Config | None) -> ConfigKeys:
    module = _module(model_type)
    arguments = module.ModelArgs
    if config is not None:
        arguments = mlx_lm.utils._get_classes(config)[1]
    keys = _keys_of(arguments)
    if "text_config" not in [*keys.required, *keys.defaults, *(config or {})]:
        return keys
    text = _text_keys(model_type, (config or {}).get("text_config") or {}) or keys
    if config is not None and "text_config" not in config:
        return text  # the language model's keys are at the top
    if text is keys:
        return ConfigKeys(text=keys)
    return dataclasses.replace(keys, text=text)


def write(config: Config, overrides: dict[str, list[float]], out: Path, seed: int) -> None:
    model = _built(config)

    def plain_pass(weights: Weights, tokens: list[int]) -> Floats:
        fresh = _filled(_built(config), weights, mx.float32)
        with _uncompiled():
            return np.array(fresh(mx.array([tokens]))[0].astype(mx.float32))

    weights = draw_weights(_slots(model), overrides, seed, plain_pass)
    model = _filled(_built(config), weights, getattr(mx, config["torch_dtype"]))
    if config.get("quantization"):
        config = config | {"quantization": _quantise(model, config["quantization"])}
    stored = _parameters(model)
    mx.save_safetensors(str(out / "model.safetensors"), stored, metadata={"format": "mlx"})
    (out / "config.json").write_text(json.dumps(config, indent=2))
    _check_loading(config["model_type"], stored, out)


@contextmanager
def _uncompiled() -> Iterator[None]:
    """On a CPU, each compiled function would cost a second or more of the C++ compiler."""
    mx.disable_compile()
    try:
        yield
    finally:
        if "MLX_DISABLE_COMPILE" not in os.environ:
            mx.enable_compile()


def _module(model_type: str) -> ModuleType:
    return importlib.import_module(f"mlx_lm.models.{resolve(model_type)}")


def _text_keys(model_type: str, text_config: Config) -> ConfigKeys | None:
    for name, value in vars(_module(model_type)).items():
        if name.startswith("Text") and dataclasses.is_dataclass(value):
            return _keys_of(value)
    for text_type in (text_config.get("model_type"), facts_of(resolve(model_type)).text):
        if text_type and text_type != model_type and resolve(text_type) in architectures():
            keys = config_keys(text_type, None)
            return keys.text or keys
    return None


def _keys_of(arguments: Any) -> ConfigKeys:
    required = []
    defaults = {}
    for each in dataclasses.fields(arguments):
        if each.default is not dataclasses.MISSING:
            defaults[each.name] = each.default
        elif each.default_factory is not dataclasses.MISSING:
            defaults[each.name] = each.default_factory()
        elif each.name != "model_type":
            required.append(each.name)
    return ConfigKeys(required=required, defaults=defaults)


def _built(config: Config) -> Any:
    config = json.loads(json.dumps(config))  # some classes change what they are given
    model_class, arguments = mlx_lm.utils._get_classes(config)
    return model_class(arguments.from_dict(config))


def _parameters(model: Any) -> dict[str, mx.array]:
    return dict(tree_flatten(model.parameters()))  # type: ignore[arg-type]


def _slots(model: Any) -> list[WeightSlot]:
    modules = dict(model.named_modules())
    slots = []
    for name, value in _parameters(model).items():
        if not mx.issubdtype(value.dtype, mx.floating):
            continue
        module = modules.get(name.rpartition(".")[0])
        is_convolution = "conv" in type(module).__name__.lower()
        slot = WeightSlot(
            name=name,
            shape=tuple(value.shape),
            inputs=math.prod(value.shape[1:] if is_convolution else value.shape[-1:]),
            is_embedding=isinstance(module, nn.Embedding),  # type: ignore[attr-defined]
            norm_offset=_norm_offset(module) if name.endswith(".weight") else 0.0,
        )
        slots.append(slot)
    return slots


def _norm_offset(module: Any) -> float:
    """Find what a norm multiplies by when its weight is zero. This spoils the module."""
    if "Norm" not in type(module).__name__:
        return 0.0
    module.weight = mx.zeros_like(module.weight)
    signs = 1.0 - 2.0 * (mx.arange(module.weight.shape[-1]) % 2)
    try:
        return round(float(np.array(module(signs[None, None])).flat[0]), 3)
    except (TypeError, ValueError):  # it takes a gate too, or another shape
        return 0.0


def _filled(model: Any, weights: Weights, float_type: mx.Dtype) -> Any:
    is_cast = getattr(model, "cast_predicate", None) or (lambda name: True)
    arrays = []
    for name, values in weights.items():
        array = mx.array(values).astype(float_type)
        arrays.append((name, array if is_cast(name) else array.astype(mx.float32)))
    model.load_weights(arrays, strict=False)
    model.eval()
    return model


def _quantise(model: Any, asked: Config) -> Config:
    """Quantise as `mlx_lm.convert` does, and return the settings for the config."""
    settings = {key: asked[key] for key in ("group_size", "bits", "mode") if key in asked}
    written = dict(settings)
    preferred = getattr(model, "quant_predicate", None) or (lambda path, module: True)

    def choose(path: str, module: Any) -> bool | Config:
        if not hasattr(module, "to_quantized"):
            return False
        choice: bool | Config = asked.get(path, preferred(path, module))
        own = choice if isinstance(choice, dict) else settings
        if module.weight.shape[-1] % own.get("group_size", settings["group_size"]):
            return False
        if isinstance(choice, dict):
            written[path] = choice
        return choice

    nn.quantize(model, **settings, class_predicate=choose)  # type: ignore[attr-defined]
    return written


def _check_loading(model_type: str, stored: dict[str, mx.array], out: Path) -> None:
    loaded = _parameters(mlx_lm.utils.load_model(out)[0])
    for name, value in stored.items():
        if name not in loaded or not mx.array_equal(loaded[name], value):
            raise MiniatureError(model_type, f"mlx-lm loads {name} back with other values")
