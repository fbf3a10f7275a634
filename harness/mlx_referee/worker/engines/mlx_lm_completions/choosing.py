"""Makes mlx-lm's own sampler and logits processors for a request."""

from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import Any

import mlx.core as mx

from mlx_referee.completions import CompletionRequest, SamplerSettings
from mlx_referee.worker.engines.mlx_lm_completions.library import all_taken, require

PROCESSORS = ("logit_bias", "repetition_penalty", "presence_penalty", "frequency_penalty")
FILTERS = ("top_p", "min_p", "xtc_probability", "top_k", "temperature")
"""Both are in the order in which mlx-lm applies them."""
PENALTY_CONTEXT = 20


def sampler_for(request: CompletionRequest) -> Any:
    """Return None for a request that sets nothing, so that the loop's own default is used."""
    if request.script:
        return _scripted(request.script)
    settings = {
        "temp" if name == "temperature" else name: _as_listed(value)
        for name, value in request.sampling.given().items()
        if not _is_for_a_processor(name)
    }
    if not settings:
        return None
    make_sampler = require("make_sampler", "sample_utils")
    return make_sampler(**all_taken(make_sampler, **settings))


def processors_for(sampling: SamplerSettings) -> Any:
    given = sampling.given()
    settings = {name: value for name, value in given.items() if _is_for_a_processor(name)}
    if not settings:
        return None
    if sampling.logit_bias:
        settings["logit_bias"] = dict(sampling.logit_bias)
    make_processors = require("make_logits_processors", "sample_utils")
    return make_processors(**all_taken(make_processors, **settings))


def _is_for_a_processor(setting: str) -> bool:
    return setting in PROCESSORS or setting.endswith("_context_size")


def _as_listed(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _scripted(script: Sequence[int]) -> Callable[[mx.array], mx.array]:
    """The loop works ahead, so it asks for more tokens than it writes."""
    tokens = chain(script, repeat(script[-1]))
    return lambda _: mx.array([next(tokens)], mx.uint32)
