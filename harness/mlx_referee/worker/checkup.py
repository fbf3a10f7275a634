"""The runtime that `referee doctor` tries: a kernel that no cache can hold, and a tiny model."""

import random
from pathlib import Path
from typing import Any

from mlx_referee.worker.interface import Context


class TinyRuntime:
    """A random 4-bit Llama. Its embedding is a gather, which Metal also compiles on first use."""

    def __init__(self) -> None:
        from mlx.nn.layers.quantized import quantize
        from mlx_lm.models.llama import Model, ModelArgs

        config = {
            "model_type": "llama",
            "hidden_size": 64,
            "intermediate_size": 64,
            "vocab_size": 256,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "rms_norm_eps": 1e-5,
        }
        self.model: Any = Model(ModelArgs.from_dict(config))
        quantize(self.model, group_size=32, bits=4)

    def begin(self, tokens: list[int]) -> Any:
        from mlx_lm.models.cache import make_prompt_cache

        self.cache = make_prompt_cache(self.model)
        return self.step(tokens)

    def step(self, tokens: list[int]) -> Any:
        import mlx.core as mx

        return self.model(mx.array([tokens]), cache=self.cache)[0, -1]


def load(weights: Path, context: Context) -> TinyRuntime:
    import mlx.core as mx

    constant = random.randrange(2, 1_000_000)  # it becomes part of the kernel's source
    # One line, so that the traceback in the doctor's report names mx.compile.
    result = mx.compile(lambda x: x * constant + x)(mx.arange(2)).tolist()
    if result != [0, constant + 1]:
        raise RuntimeError("a newly compiled kernel gave a wrong result")
    return TinyRuntime()
