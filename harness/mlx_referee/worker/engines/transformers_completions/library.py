"""Loads a model with transformers, and says what kind of model it is."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers import AutoModelForCausalLM, DynamicCache, GenerationConfig

from mlx_referee.completions import ADAPTER, LOAD_OPTIONS
from mlx_referee.worker.interface import Context

_PLAIN_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer"}
_PLAIN_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}
_IS_BEFORE_4_56 = tuple(map(int, transformers.__version__.split(".")[:2])) < (4, 56)
"""Such a release has `torch_dtype` for `dtype`, and its DynamicCache takes no config."""


class LoadedModel(NamedTuple):
    model: Any
    end_tokens: list[int]
    """Those of the checkpoint's generation config."""


def load_model(
    weights: Path, context: Context, *, float32: bool, options: Mapping[str, Any] | None = None
) -> LoadedModel:
    """The model gets an empty generation config, so that no default of the checkpoint applies."""
    device = torch.accelerator.current_accelerator() if context.on_gpu else "cpu"
    load_options = {name: each for name, each in (options or {}).items() if name in LOAD_OPTIONS}
    adapter = load_options.pop(ADAPTER, None)
    model = AutoModelForCausalLM.from_pretrained(
        weights,
        trust_remote_code=context.trust_remote_code,
        **dtype_argument(torch.float32 if float32 and context.widens_weights else "auto"),
        **load_options,
    )
    if adapter:
        model.load_adapter(adapter)
    if float32 and not context.widens_weights:
        _widen_all_but_matrices(model)
    ends = model.generation_config.eos_token_id
    end_tokens = [ends] if isinstance(ends, int) else list(ends or ())
    model.generation_config = GenerationConfig(pad_token_id=0)
    return LoadedModel(model.to(device or "cpu"), end_tokens)


def _widen_all_but_matrices(model: Any) -> None:
    """A linear layer widens its matrix for each product, so the model computes in float32."""
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.forward = partial(_linear_in_float32, module)
            continue
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if tensor.is_floating_point():
                tensor.data = tensor.data.float()


def _linear_in_float32(layer: Any, inputs: Any) -> Any:
    bias = None if layer.bias is None else layer.bias.float()
    return torch.nn.functional.linear(inputs.float(), layer.weight.float(), bias)


def dtype_argument(dtype: Any) -> dict[str, Any]:
    return {"torch_dtype" if _IS_BEFORE_4_56 else "dtype": dtype}


def empty_cache(model: Any) -> Any:
    return DynamicCache() if _IS_BEFORE_4_56 else DynamicCache(config=model.config)


def has_a_window(cache: Any) -> bool:
    return any(getattr(cache, "is_sliding", ()))


def has_only_attention(model: Any) -> bool:
    """Say whether it keeps nothing but keys and values, and so no recurrent state."""
    if getattr(model, "_is_stateful", False):
        return False
    if _IS_BEFORE_4_56:
        return _PLAIN_LAYER_TYPES.issuperset(getattr(model.config, "layer_types", None) or ())
    return all(type(layer).__name__ in _PLAIN_LAYERS for layer in empty_cache(model).layers)
