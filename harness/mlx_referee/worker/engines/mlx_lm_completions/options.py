"""Turns a side's options into what mlx-lm's calls take."""

from inspect import signature
from typing import Any

from msgspec import structs

from mlx_referee.completions import DRAFT_MODEL, LOAD_OPTIONS, EngineSetup
from mlx_referee.worker.engines.mlx_lm_completions.library import find

_FIELDS = {
    "prefill_step_size": "prefill_step",
    "kv_bits": "kv_bits",
    "kv_group_size": "kv_group_size",
    "quantized_kv_start": "quantized_kv_start",
    "max_kv_size": "max_kv_size",
}
"""The options that the checks also set, with their fields in `EngineSetup`."""
_NOT_OPTIONS = {
    "prompt",
    "model",
    "stream",
    "max_tokens",
    "sampler",
    "logits_processors",
    "prompt_cache",
    "prompt_progress_callback",
    "input_embeddings",
}


def option_names() -> list[str]:
    names = ("generate_step", "speculative_generate_step")
    loops = [loop for name in names if (loop := find(name, "generate", "utils"))]
    return sorted({name for loop in loops for name in signature(loop).parameters} - _NOT_OPTIONS)


def with_options_as_fields(setup: EngineSetup) -> EngineSetup:
    """What is left in `options` is for the loop alone."""
    fields: dict[str, Any] = {}
    rest = {}
    for name, value in setup.options.items():
        if name in _FIELDS:
            fields[_FIELDS[name]] = value
        elif name not in LOAD_OPTIONS:
            rest[name] = value
    if DRAFT_MODEL not in rest:  # stream_generate drops it too
        rest.pop("num_draft_tokens", None)
    return structs.replace(setup, options=rest, **fields)
