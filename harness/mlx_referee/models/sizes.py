"""Estimates what a model needs on a device, from its size and its config.json alone."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mlx_referee.errors import UsageError
from mlx_referee.formats.settings import config_setting
from mlx_referee.storage.files import read_file_up_to

_MAX_CONFIG_BYTES = 16_000_000
_PYTHON_BYTES = 1.5e9
_LOAD_OVERHEAD = 1.1
_SCALE_BITS = 0.25
"""The least that a quantisation's scales add to each weight."""


@dataclass(frozen=True)
class _DeviceRates:
    operations_per_second: float
    memory_bytes_per_second: float


# Both are on the slow side: two cloud cores, and a base M1.
_CPU = _DeviceRates(operations_per_second=36e9, memory_bytes_per_second=5e9)
_GPU = _DeviceRates(operations_per_second=2e12, memory_bytes_per_second=50e9)


class TokenSeconds(NamedTuple):
    """The time that one token takes in each phase."""

    prefill: float
    decode: float


@dataclass(frozen=True)
class ModelSize:
    stored_bytes: int
    bits: float
    """For each weight, with its share of the scales."""
    cache_values_per_token: int
    is_gguf: bool = False
    """Its weights are run in their own type on any device."""

    @property
    def parameters(self) -> float:
        return self.stored_bytes * 8 / self.bits

    def loaded_bytes(self, on_cpu: bool) -> float:
        """Return the weights' size: in float32 on a CPU, and in their own type on a GPU."""
        return 4 * self.parameters if on_cpu and not self.is_gguf else self.stored_bytes

    def memory_bytes(self, on_cpu: bool, tokens: int) -> float:
        """Return a worker's peak memory, with this many tokens in its cache."""
        weights = _LOAD_OVERHEAD * self.loaded_bytes(on_cpu)
        is_converted = on_cpu and self.bits < 32 and not self.is_gguf
        originals = self.stored_bytes if is_converted else 0  # both exist during a load
        bytes_per_value = 4 if on_cpu else 2
        cache = self.cache_values_per_token * tokens * bytes_per_value
        return weights + originals + 2 * cache + _PYTHON_BYTES

    def token_seconds(self, on_cpu: bool) -> TokenSeconds:
        """Estimate a token's time, as if every weight took part."""
        rates = _CPU if on_cpu else _GPU
        return TokenSeconds(
            prefill=2 * self.parameters / rates.operations_per_second,
            decode=self.loaded_bytes(on_cpu) / rates.memory_bytes_per_second,
        )


def model_size(stored_bytes: int, config: Path | None) -> ModelSize:
    """Describe a model. Without its config.json, assume 16 bits and leave out the cache."""
    if config is None:
        return ModelSize(stored_bytes, bits=16, cache_values_per_token=0)
    try:
        settings = json.loads(read_file_up_to(config, _MAX_CONFIG_BYTES))
        text_settings = settings.get("text_config") or {}
        bits = _bits_per_weight(settings | text_settings)
    except (ValueError, TypeError, AttributeError):
        raise UsageError(f"{config}: is not a model's settings in JSON. Mend it.") from None
    return ModelSize(
        stored_bytes, bits, _cache_values_per_token(config), is_gguf="gguf_bits" in settings
    )


def _bits_per_weight(settings: dict[str, Any]) -> float:
    if "gguf_bits" in settings:
        return max(float(settings["gguf_bits"]), 1)
    quantisation = settings.get("quantization") or settings.get("quantization_config")
    if quantisation:
        is_fp8 = "fp8" in str(quantisation.get("quant_method"))
        bits = float(quantisation.get("bits", 8 if is_fp8 else 4))
        return max(bits, 1) + _SCALE_BITS
    dtype = settings.get("dtype") or settings.get("torch_dtype")
    return 32 if dtype == "float32" else 16


def _cache_values_per_token(config: Path) -> int:
    def setting(*names: str) -> int:
        """Return 0 for a setting that is missing or negative."""
        value = config_setting(config, *names) or 0
        return max(value, 0)

    layers = setting("num_hidden_layers", "n_layer")
    heads = setting("num_attention_heads", "n_head")
    key_value_heads = setting("num_key_value_heads") or heads
    head_width = setting("head_dim")
    if head_width == 0:
        head_width = setting("hidden_size", "n_embd") // max(heads, 1)
    return layers * 2 * key_value_heads * head_width  # a key and a value for each head
