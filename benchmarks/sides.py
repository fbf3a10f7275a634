"""Sides and models for the benchmarks of `referee compare`. None of them needs the network."""

import json
import math
import shutil
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.bench import DENSE
from mlx_referee.contest.checkpoint import challenge_checkpoint
from mlx_referee.formats.challenge import read_challenge
from mlx_referee.models.model_files import is_about_weights
from mlx_referee.progress import Progress

_GROUP = 64
_LLAMA_8B: dict[str, Any] = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "quantization": {"group_size": _GROUP, "bits": 4},
}

SLOWER = """
def _linger(seconds):
    end = time.perf_counter() + {share} * seconds
    while time.perf_counter() < end:
        pass

class _Watch:
    # A long lap may hold a freeze, which only the processor's clock leaves out.
    def __init__(self):
        self.seconds = 0.0
        self._last = time.perf_counter(), time.process_time()

    def lap(self):
        now = time.perf_counter(), time.process_time()
        self.seconds += min(now[0] - self._last[0], now[1] - self._last[1] + 0.05)
        self._last = now

    def finish(self):
        mx.synchronize(generation_stream)
        self.lap()
        _linger(self.seconds)

def stream_generate(*args, _sound=stream_generate, **options):
    watch = _Watch()
    for response in _sound(*args, **options):
        watch.lap()
        yield response
    watch.finish()

class BatchGenerator(BatchGenerator):
    def next(self):
        watch = self.__dict__.setdefault("_watch", _Watch())
        result = super().next()
        watch.lap()
        return result

    def close(self):
        if watch := self.__dict__.pop("_watch", None):
            watch.finish()
        super().close()
"""
"""For the end of mlx-lm's generate.py. It makes every request take longer by a `share`."""


def copy_of_mlx_lm(folder: Path, addition: str = "") -> Path:
    """Make a side of the installed mlx-lm, with more code at the end of its generate.py."""
    spec = find_spec("mlx_lm")
    assert spec is not None
    assert spec.origin is not None
    shutil.copytree(Path(spec.origin).parent, folder / "mlx_lm")
    with (folder / "mlx_lm/generate.py").open("a") as file:
        file.write(addition)
    return folder


def copy_of_the_model(folder: Path, *, with_weights: bool = True) -> Path:
    """Copy the examples' model, SmolLM2-135M-Instruct."""
    model = challenge_checkpoint(read_challenge(DENSE).model, DENSE, Progress())
    folder.mkdir()
    for name, path in model.files.items():
        if with_weights or not is_about_weights(name):
            shutil.copyfile(path, folder / name)
    return folder


def write_random_8b(folder: Path, layers: int = 32) -> Path:
    """Write random 4-bit weights in the shape of Llama 3 8B, with SmolLM2's tokenizer."""
    import mlx.core as mx

    random = np.random.default_rng(0)
    width = _LLAMA_8B["hidden_size"]
    inner = _LLAMA_8B["intermediate_size"]
    key_width = width * _LLAMA_8B["num_key_value_heads"] // _LLAMA_8B["num_attention_heads"]
    shapes = dict.fromkeys(("model.embed_tokens", "lm_head"), (_LLAMA_8B["vocab_size"], width))
    norms = ["model.norm"]
    for layer in (f"model.layers.{number}" for number in range(layers)):
        shapes |= {f"{layer}.self_attn.{name}_proj": (width, width) for name in "qo"}
        shapes |= {f"{layer}.self_attn.{name}_proj": (key_width, width) for name in "kv"}
        shapes |= {f"{layer}.mlp.{name}_proj": (inner, width) for name in ("gate", "up")}
        shapes[f"{layer}.mlp.down_proj"] = (width, inner)
        norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]

    copy_of_the_model(folder, with_weights=False)
    (folder / "config.json").write_text(json.dumps(_LLAMA_8B | {"num_hidden_layers": layers}))
    with mx.stream(mx.cpu):
        weights = {f"{name}.weight": mx.ones(width, mx.bfloat16) for name in norms}
        for name, (rows, columns) in shapes.items():
            packed = random.integers(0, 2**32, (rows, columns // 8), dtype=np.uint32)
            scale = 1 / math.sqrt(21.25 * columns)  # 21.25 is the variance of 0 to 15
            groups = (rows, columns // _GROUP)
            weights[f"{name}.weight"] = mx.array(packed)
            weights[f"{name}.scales"] = mx.full(groups, scale, mx.bfloat16)
            weights[f"{name}.biases"] = mx.full(groups, -7.5 * scale, mx.bfloat16)
        mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    return folder
