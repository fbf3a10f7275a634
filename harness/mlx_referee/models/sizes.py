"""Estimates what a model needs on a device, from its size and its config.json alone."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_referee.errors import UsageError
from mlx_referee.formats.settings import config_setting
from mlx_referee.storage.files import read_file_up_to

_MAX_CONFIG_BYTES = 16_000_000
_PYTHON_BYTES = 1.5e9
# Operations and bytes of memory a second, on the slow side: two cloud cores, and a base M1.
_CPU, _GPU = (36e9, 5e9), (2e12, 50e9)


@dataclass(frozen=True)
class ModelSize:
    stored_bytes: int
    bits: float
    """For each weight, with its share of the scales."""
    cache_values_per_token: int

    @property
    def parameters(self) -> float:
        return self.stored_bytes * 8 / self.bits

    def loaded_bytes(self, on_cpu: bool) -> float:
        """Return the weights' size: in float32 on a CPU, and in their own type on a GPU."""
        return 4 * self.parameters if on_cpu else self.stored_bytes

    def memory_bytes(self, on_cpu: bool, tokens: int) -> float:
        converted = self.stored_bytes if on_cpu and self.bits < 32 else 0  # both exist in a load
        cache = self.cache_values_per_token * tokens * (4 if on_cpu else 2)
        return 1.1 * self.loaded_bytes(on_cpu) + converted + 2 * cache + _PYTHON_BYTES

    def token_seconds(self, on_cpu: bool) -> tuple[float, float]:
        """Return a prefill token's time and a decode token's, as if every weight took part."""
        operations, bandwidth = _CPU if on_cpu else _GPU
        return 2 * self.parameters / operations, self.loaded_bytes(on_cpu) / bandwidth


def model_size(stored_bytes: int, config: Path | None) -> ModelSize:
    if config is None:
        return ModelSize(stored_bytes, 16, 0)
    try:
        whole = json.loads(read_file_up_to(config, _MAX_CONFIG_BYTES))
        bits = _bits(whole | (whole.get("text_config") or {}))
    except (ValueError, TypeError, AttributeError):
        raise UsageError(f"{config}: is not a model's settings in JSON. Mend it.") from None

    def setting(*names: str) -> int:
        return max(config_setting(config, *names) or 0, 0)

    heads = setting("num_attention_heads", "n_head")
    width = setting("head_dim") or setting("hidden_size", "n_embd") // max(heads, 1)
    per_layer = 2 * (setting("num_key_value_heads") or heads) * width
    return ModelSize(stored_bytes, bits, setting("num_hidden_layers", "n_layer") * per_layer)


def _bits(config: dict[str, Any]) -> float:
    if packing := config.get("quantization") or config.get("quantization_config"):
        named = 8 if "fp8" in str(packing.get("quant_method")) else 4
        return max(float(packing.get("bits", named)), 1) + 0.25  # the least that scales add
    return 32 if (config.get("dtype") or config.get("torch_dtype")) == "float32" else 16
