"""Asks `generate` for a quantised cache, from a backend that is installed."""

from importlib.util import find_spec
from typing import Any

from transformers import cache_utils

from mlx_referee.completions import DeclinedError, EngineSetup
from mlx_referee.worker.engines.transformers_completions.library import (
    empty_cache,
    has_a_window,
    has_only_attention,
)


def quantised_cache_options(model: Any, setup: EngineSetup) -> dict[str, Any]:
    if setup.quantized_kv_start:
        raise DeclinedError("its quantised cache has no later start")
    if not has_only_attention(model) or has_a_window(empty_cache(model)):
        raise DeclinedError("it quantises only a cache of full attention")
    return {"cache_implementation": "quantized", "cache_config": _backend(setup)}


def _backend(setup: EngineSetup) -> dict[str, Any]:
    grouped = {"nbits": setup.kv_bits}
    if setup.kv_group_size:
        grouped["q_group_size"] = setup.kv_group_size
    if setup.kv_bits in (2, 4) and find_spec("optimum") and find_spec("optimum.quanto"):
        return {"backend": "quanto", **grouped}
    if find_spec("hqq"):
        return {"backend": "hqq", **grouped}
    if grouped == {"nbits": 8} and hasattr(cache_utils, "Fp8QuantizedLayer"):
        return {"backend": "fp8"}
    raise DeclinedError("neither optimum-quanto nor hqq is installed")
