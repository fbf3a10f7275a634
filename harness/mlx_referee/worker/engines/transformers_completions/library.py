"""Loads a model with transformers, and says what kind of model it is."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, DynamicCache, GenerationConfig

from mlx_referee.worker.interface import Context

_PLAIN_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer"}


class LoadedModel(NamedTuple):
    model: Any
    end_tokens: list[int]
    """Those of the checkpoint's generation config."""


def load_model(weights: Path, context: Context, *, float32: bool) -> LoadedModel:
    """The model gets an empty generation config, so that no default of the checkpoint applies."""
    device = torch.accelerator.current_accelerator() if context.on_gpu else "cpu"
    model = AutoModelForCausalLM.from_pretrained(
        weights,
        dtype=torch.float32 if float32 else "auto",
        trust_remote_code=context.trust_remote_code,
    )
    ends = model.generation_config.eos_token_id
    end_tokens = [ends] if isinstance(ends, int) else list(ends or ())
    model.generation_config = GenerationConfig(pad_token_id=0)
    return LoadedModel(model.to(device or "cpu"), end_tokens)


def has_only_attention(model: Any) -> bool:
    """Say whether it keeps nothing but keys and values, and so no recurrent state."""
    if getattr(model, "_is_stateful", False):
        return False
    layers = DynamicCache(config=model.config).layers
    return all(type(layer).__name__ in _PLAIN_LAYERS for layer in layers)
