"""Grades a quantised Llama in plain NumPy, with none of MLX's code and none of the referee's."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import deserialize

Config = dict[str, Any]
Weights = dict[str, Any]

_TYPES: dict[str, Any] = {"F32": np.float32, "F16": np.float16, "U32": np.uint32, "BF16": np.uint16}


def read_weights(folder: Path) -> tuple[Config, Weights]:
    """Return each matrix in float32, with quantised ones unpacked."""
    config = json.loads((folder / "config.json").read_text())
    arrays = {}
    for file in folder.glob("model*.safetensors"):
        for name, tensor in deserialize(file.read_bytes()):  # type: ignore[no-untyped-call]
            array = np.frombuffer(tensor["data"], _TYPES[tensor["dtype"]]).reshape(tensor["shape"])
            if tensor["dtype"] == "BF16":
                array = (array.astype(np.uint32) << 16).view(np.float32)
            arrays[name] = array if tensor["dtype"] == "U32" else array.astype(np.float32)
    weights = {}
    for name, array in arrays.items():
        module, _, kind = name.rpartition(".")
        if array.dtype == np.uint32:
            bits = config["quantization"]["bits"]
            array = _unpacked(array, arrays[f"{module}.scales"], arrays[f"{module}.biases"], bits)
        if kind == "weight":
            weights[module] = array
    return config, weights


def _unpacked(words: Any, scales: Any, biases: Any, bits: int) -> Any:
    rows = len(words)
    stream = np.unpackbits(words.view(np.uint8), axis=1, bitorder="little")
    levels = np.packbits(stream.reshape(rows, -1, bits), axis=2, bitorder="little")
    groups = levels.reshape(rows, scales.shape[1], -1)
    return (groups * scales[..., None] + biases[..., None]).reshape(rows, -1)


def logprobs(config: Config, weights: Weights, tokens: list[int]) -> Any:
    """One pass over the whole text, with a row for each position."""
    count = len(tokens)
    heads = config["num_attention_heads"]
    width = config.get("head_dim") or config["hidden_size"] // heads
    theta = config.get("rope_theta") or config["rope_parameters"]["rope_theta"]
    angles = np.outer(np.arange(count), float(theta) ** (-np.arange(0, width, 2) / width))
    cos = np.cos(angles).astype(np.float32)
    sin = np.sin(angles).astype(np.float32)
    future = np.triu(np.full((count, count), -np.inf, np.float32), 1)

    def norm(x: Any, name: str) -> Any:
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[name]

    def in_heads(x: Any, name: str) -> Any:
        projected = (x @ weights[name].T).reshape(count, -1, width).transpose(1, 0, 2)
        return np.repeat(projected, heads // len(projected), axis=0)

    def rotated(x: Any) -> Any:
        first, second = np.split(x, 2, axis=-1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    x = weights["model.embed_tokens"][tokens]
    for number in range(config["num_hidden_layers"]):
        layer = f"model.layers.{number}"
        normed = norm(x, f"{layer}.input_layernorm")
        queries, keys, values = (in_heads(normed, f"{layer}.self_attn.{n}_proj") for n in "qkv")
        scores = rotated(queries) @ rotated(keys).transpose(0, 2, 1) / width**0.5 + future
        mixed = (np.exp(_log_softmax(scores)) @ values).transpose(1, 0, 2).reshape(count, -1)
        x = x + mixed @ weights[f"{layer}.self_attn.o_proj"].T
        normed = norm(x, f"{layer}.post_attention_layernorm")
        gate = normed @ weights[f"{layer}.mlp.gate_proj"].T
        inner = gate * (1 + np.tanh(gate / 2)) / 2 * (normed @ weights[f"{layer}.mlp.up_proj"].T)
        x = x + inner @ weights[f"{layer}.mlp.down_proj"].T
    head = weights["lm_head" if "lm_head" in weights else "model.embed_tokens"]
    return _log_softmax((norm(x, "model.norm") @ head.T).astype(np.float64))


def _log_softmax(x: Any) -> Any:
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def direct_grade(
    original: Path, conversion: Path, texts: Sequence[Sequence[int]], first: int
) -> dict[str, float]:
    """Grade each text's tokens from position `first` on. The keys are those of compare.json."""
    models = [read_weights(original), read_weights(conversion)]
    kl = []
    agrees = []
    more_loss = []
    for text in texts:
        base, head = (logprobs(*model, list(text[:-1]))[first - 1 :] for model in models)
        kl += list((np.exp(base) * (base - head)).sum(-1))
        agrees += list(base.argmax(-1) == head.argmax(-1))
        more_loss += list((base - head)[np.arange(len(base)), list(text[first:])])
    return {
        "kl": float(np.mean(kl)),
        "kl_p99": float(np.percentile(kl, 99)),
        "top1_agreement": float(np.mean(agrees)),
        "perplexity_ratio": float(np.exp(np.mean(more_loss))),
    }
