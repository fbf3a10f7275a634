"""Finds out whether a runtime that was asked for float32 computes in 16 bits all the same."""

import sys
from typing import Any

import numpy as np

from mlx_referee.sampling import as_floats
from mlx_referee.worker.interface import Context

_TRIAL_TOKENS = 4
_TELLING_VALUES = 32
"""With so many different logits, not all of them fit in 16 bits by chance."""


def runtime_float_type(runtime: Any, context: Context) -> str:
    """Name the narrowest type that the runtime is seen to compute in."""
    logits = runtime.begin(list(range(min(context.chunk_tokens, _TRIAL_TOKENS))))
    state = getattr(runtime, "state", None)
    return narrowest_type(logits, state() if callable(state) else ())


def narrowest_type(logits: Any, state: Any) -> str:
    """Go by the runtime's cache, and by the logits' values, since they may have been widened."""
    if mx := sys.modules.get("mlx.core"):
        from mlx.utils import tree_flatten, tree_map

        arrays = tree_map(lambda leaf: getattr(leaf, "state", leaf), state)  # mlx-lm's caches
        leaves: Any = tree_flatten(arrays)
        held = [getattr(leaf, "dtype", None) for _, leaf in leaves]
        for name in ("bfloat16", "float16"):
            if any(isinstance(dtype, mx.Dtype) and dtype == getattr(mx, name) for dtype in held):
                return name
    values = np.unique(as_floats(logits))
    values = values[np.isfinite(values)]
    if len(values) < _TELLING_VALUES:
        return "float32"
    if not (values.view(np.uint32) & 0xFFFF).any():
        return "bfloat16"
    if (values.astype(np.float16) == values).all():
        return "float16"
    return "float32"
