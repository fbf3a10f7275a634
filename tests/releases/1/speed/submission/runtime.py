"""The model as mlx-lm runs it."""

from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model

from mlx_referee import Context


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
    if mx.default_device() == mx.Device(mx.cpu):
        model.set_dtype(mx.float32)  # the only type that a CPU's BLAS speeds up
    mx.eval(model.parameters())
    return Runtime(model)
