"""The model as mlx-lm runs it."""

from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import dequantize_model, load_model

from mlx_referee import Context

PYTHON_BYTES = 500_000_000


class Runtime:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.cache: list[Any] = []

    def begin(self, tokens: list[int]) -> mx.array:
        self.cache = make_prompt_cache(self.model)
        return self.step(tokens)

    def step(self, tokens: list[int]) -> mx.array:
        logits: mx.array = self.model(mx.array([tokens]), cache=self.cache)
        return logits[0, -1]

    def state(self) -> Any:
        return [layer.state for layer in self.cache]


def load(weights: Path, context: Context) -> Runtime:
    model, _ = load_model(weights, lazy=True)
    on_cpu = mx.default_device() == mx.Device(mx.cpu)
    # The reference is recorded in float32, which is also the only type that a CPU's BLAS speeds up.
    if context.float32 or on_cpu:
        model.set_dtype(mx.float32)
    # Quantised layers bypass the BLAS, and are some twenty times slower there.
    if on_cpu and can_dequantise(model, context.memory_bytes):
        dequantize_model(model).set_dtype(mx.float32)
    mx.eval(model.parameters())
    return Runtime(model)


def can_dequantise(model: Any, memory_bytes: int) -> bool:
    """Say whether the packed and the float32 weights fit in memory together."""
    packed = [layer for layer in model.modules() if "scales" in layer and hasattr(layer, "bits")]
    if not packed or any("global_scale" in layer for layer in packed):  # mlx-lm would drop that
        return False
    unpacked = sum(layer.weight.nbytes * 32 // layer.bits for layer in packed)
    held = sum(array.nbytes for _, array in tree_flatten(model.parameters()))  # type: ignore[misc]
    return bool(held + unpacked + PYTHON_BYTES < memory_bytes)
