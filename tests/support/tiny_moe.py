"""A seeded three-layer Granite mixture of experts, in bfloat16 as the real one is.

Its experts are as large as the real ones, so that they outweigh Python and a memory cap can bite.
"""

import json
import shutil

import numpy as np

from support.tiny import VOCABULARY, WIDTH

LAYERS, EXPERTS, PER_TOKEN, INNER = 3, 28, 2, 8192
EXPERT_BYTES = 3 * WIDTH * INNER * 2
CONFIG = {
    "model_type": "granitemoe",
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_local_experts": EXPERTS,
    "num_experts_per_tok": PER_TOKEN,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "attention_bias": False,
    "attention_multiplier": 0.2,
    "embedding_multiplier": 1.5,
    "residual_multiplier": 0.7,
    "logits_scaling": 2.0,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "tie_word_embeddings": True,
    "vocab_size": VOCABULARY,
}


def write_model(folder, tokenizer_from, seed=0):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    _save(_weights(np.random.default_rng(seed)), folder / "model.safetensors")
    for file in tokenizer_from.glob("tokenizer*.json"):
        shutil.copy(file, folder)
    return folder


def _weights(random):
    def matrix(*shape, gain=1.0):
        values = random.random(shape, np.float32) - 0.5
        return _bfloat16(values * np.float32(gain * (12 / shape[-1]) ** 0.5))

    def norm():
        return _bfloat16(random.random(WIDTH, np.float32) + 0.5)

    weights = {
        "model.embed_tokens.weight": matrix(VOCABULARY, WIDTH, gain=4),
        "model.norm.weight": norm(),
    }
    for layer in range(LAYERS):
        parts = {
            "input_layernorm": norm(),
            "post_attention_layernorm": norm(),
            "self_attn.q_proj": matrix(WIDTH, WIDTH, gain=2),
            "self_attn.k_proj": matrix(WIDTH // 2, WIDTH, gain=2),
            "self_attn.v_proj": matrix(WIDTH // 2, WIDTH, gain=2),
            "self_attn.o_proj": matrix(WIDTH, WIDTH),
            "block_sparse_moe.router.layer": matrix(EXPERTS, WIDTH, gain=2),
            "block_sparse_moe.input_linear": matrix(EXPERTS, 2 * INNER, WIDTH),
            "block_sparse_moe.output_linear": matrix(EXPERTS, WIDTH, INNER, gain=3),
        }
        weights |= {f"model.layers.{layer}.{name}.weight": part for name, part in parts.items()}
    return weights


def _bfloat16(values):
    return (values.view(np.uint32) >> 16).astype(np.uint16)


def _save(weights, path):
    """safetensors by hand, because numpy has no bfloat16 to give the library."""
    entries, end = {}, 0
    for name, array in weights.items():
        start, end = end, end + array.nbytes
        entries[name] = {"dtype": "BF16", "shape": array.shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.writelines(array.data for array in weights.values())
