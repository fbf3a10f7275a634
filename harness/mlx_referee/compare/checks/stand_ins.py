"""Writes the smallest checkpoint that every engine loads: a Llama whose logits are a table.

Samplers, templates and stop rules do not depend on the model, so they are checked on these.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from mlx_referee.sampling import Floats

WIDTH = 64
_NORM_EPSILON = 1e-12


def write_table_model(folder: Path, table: Floats, **settings: Any) -> None:
    """After the token `t`, its logits are `table[t % WIDTH]`. It still needs a tokenizer."""
    vocabulary = table.shape[1]
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "dtype": "float32",
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "max_position_embeddings": 8192,
        "rms_norm_eps": _NORM_EPSILON,
        "tie_word_embeddings": False,
        "vocab_size": vocabulary,
        **settings,
    }
    weights = {
        "model.embed_tokens.weight": np.eye(WIDTH)[np.arange(vocabulary) % WIDTH],
        "model.norm.weight": np.full(WIDTH, WIDTH**-0.5),  # which undoes the norm of a one-hot row
        "lm_head.weight": table.T,
    }
    for name in ("input_layernorm", "post_attention_layernorm"):
        weights[f"model.layers.0.{name}.weight"] = np.ones(WIDTH)
    for name in ("q", "k", "v", "o"):
        weights[f"model.layers.0.self_attn.{name}_proj.weight"] = np.zeros((WIDTH, WIDTH))
    for name in ("gate", "up", "down"):
        weights[f"model.layers.0.mlp.{name}_proj.weight"] = np.zeros((WIDTH, WIDTH))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    arrays = {name: np.ascontiguousarray(value, np.float32) for name, value in weights.items()}
    save_file(arrays, folder / "model.safetensors", metadata={"format": "pt"})
