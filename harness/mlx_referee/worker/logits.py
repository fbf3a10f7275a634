"""Evaluates a runtime's logits, and leaves the whole vector where the referee can read it.

A submission could replace this, so it does no more than it must: one copy, in the logits' own type.
"""

import mmap
import os
import sys
from contextlib import suppress
from functools import cache
from typing import Any

from mlx_referee import protocol

_UNREADABLE = (AttributeError, BufferError, RuntimeError, TypeError, ValueError)
"""What NumPy and DLPack raise for an array that they cannot read."""
_last: list[memoryview] = []
"""Keeps the logits until the next ones come, as a plain loop would."""


class InvalidLogitsError(Exception):
    kind = protocol.ERROR_INVALID_LOGITS


def hand_over(logits: Any, state: Any) -> tuple[str, int]:
    """Return the type and the number of the logits, once they and `state` have been computed."""
    mx = sys.modules.get("mlx.core")
    if mx and isinstance(logits, mx.array):
        kind = _mlx_types(mx).get(logits.dtype)
        if kind is None:
            logits = logits.astype(mx.float32)
            kind = "float32"
        if type(state) is not tuple or state:  # an empty tuple stands for no state
            mx.eval(logits, state)
        view = memoryview(logits)  # this evaluates them, and on CUDA fetches them from the card
        if not view.c_contiguous:
            view = memoryview(mx.contiguous(logits))
    else:
        if mx:
            mx.eval(state)
        logits = _as_numpy(logits)
        kind = logits.dtype.name
        view = memoryview(logits)
    if view.ndim != 1 or not 0 < len(view) <= protocol.MAX_VOCABULARY:
        raise InvalidLogitsError(f"The logits have shape {view.shape}, not (vocab,).")
    shared_memory()[: view.nbytes] = view
    _last[:] = [view]
    return kind, len(view)


@cache
def shared_memory() -> mmap.mmap:
    return mmap.mmap(int(os.environ["MLX_REFEREE_LOGITS"]), protocol.LOGITS_BYTES)


@cache
def _mlx_types(mx: Any) -> dict[Any, str]:
    return {getattr(mx, name): name for name in ("float32", "float16", "bfloat16")}


def _as_numpy(logits: Any) -> Any:
    import numpy as np

    for read in (np.asarray, lambda array: np.from_dlpack(array, device="cpu")):
        with suppress(*_UNREADABLE):
            values = read(logits)
            if values.dtype.kind in "fiu":  # floats or integers
                kind = np.float16 if values.dtype == np.float16 else np.float32
                return np.asarray(values, kind, order="C")
    name = type(logits).__name__
    raise InvalidLogitsError(f"The runtime returned {name}, which neither NumPy nor DLPack reads.")
