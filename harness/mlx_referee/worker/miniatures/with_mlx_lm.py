"""Builds a miniature from mlx-lm's own classes, in whichever version is imported."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx_lm.utils
import numpy as np
from mlx.utils import tree_flatten

from mlx_referee.worker.miniatures.errors import MiniatureError
from mlx_referee.worker.miniatures.mlx_lm_types import architectures, config_keys, resolve
from mlx_referee.worker.miniatures.tables import ArchitectureFacts, Config
from mlx_referee.worker.miniatures.vocabulary import with_vocabulary
from mlx_referee.worker.miniatures.weights import (
    PROBED_LOGITS,
    Floats,
    Weights,
    WeightSlot,
    draw_weights,
)

__all__ = ["architectures", "config_keys", "resolve", "write"]

_FOR_TRANSFORMERS = "config.0.json"
"""transformers, from version 0 on, reads this in place of a config.json that names it."""


def write(config: Config, facts: ArchitectureFacts, out: Path, seed: int) -> None:
    mx.set_default_device(mx.Device(mx.cpu))  # a GPU would take far longer to compile its kernels
    model = _built(config)
    keys = config_keys(config["model_type"], config)
    probed = with_vocabulary(config, keys, max(PROBED_LOGITS, facts.least_vocabulary))

    def plain_pass(weights: Weights, tokens: list[int]) -> Floats:
        fresh = _built(probed)  # the rest of a large vocabulary would take most of the time
        fresh = _filled(fresh, _cropped(weights, fresh), mx.float32)
        with _uncompiled():
            return np.array(fresh(mx.array([tokens]))[0].astype(mx.float32))

    weights = draw_weights(_slots(model), facts.weights, seed, plain_pass)
    model = _filled(_built(config), weights, getattr(mx, config["torch_dtype"]))
    if config.get("quantization"):
        config = config | {"quantization": _quantise(model, config["quantization"])}
    if facts.hidden_from_transformers:
        config = config | {"configuration_files": [_FOR_TRANSFORMERS]}
        (out / _FOR_TRANSFORMERS).write_text("{}")
    (out / "config.json").write_text(json.dumps(config, indent=2))
    _save(config["model_type"], _parameters(model), out)


@contextmanager
def _uncompiled() -> Iterator[None]:
    """On a CPU, each compiled function would cost a second or more of the C++ compiler."""
    mx.disable_compile()
    try:
        yield
    finally:
        if "MLX_DISABLE_COMPILE" not in os.environ:
            mx.enable_compile()


def _built(config: Config) -> Any:
    config = json.loads(json.dumps(config))  # some classes change what they are given
    model_class, arguments = mlx_lm.utils._get_classes(config)
    return model_class(arguments.from_dict(config))


def _parameters(model: Any) -> dict[str, mx.array]:
    return dict(tree_flatten(model.parameters()))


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


def _cropped(weights: Weights, model: Any) -> Weights:
    shapes = {name: value.shape for name, value in _parameters(model).items()}
    return {name: values[tuple(map(slice, shapes[name]))] for name, values in weights.items()}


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
    settings: Config = {key: asked[key] for key in ("group_size", "bits", "mode") if key in asked}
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


def _save(model_type: str, parameters: dict[str, mx.array], out: Path) -> None:
    """Save weights that load as they are. A loader may normalise some, so it gets two tries."""
    for tolerance in (0.0, 0.01):
        mx.save_safetensors(str(out / "model.safetensors"), parameters, metadata={"format": "mlx"})
        loaded = _parameters(mlx_lm.utils.load_model(out)[0])
        changed = [
            name
            for name, value in parameters.items()
            if not mx.array_equal(loaded[name], value)  # which is much the quicker
            and not mx.allclose(loaded[name], value, rtol=tolerance, atol=0)
        ]
        if not changed:
            return
        parameters = loaded
    raise MiniatureError(model_type, f"mlx-lm changes {changed[0]} each time that it loads it")
