"""Forces a runtime's lazy logits, and reduces them to the few that a reply carries."""

import sys
from contextlib import suppress
from typing import Any

import numpy as np

from mlx_referee import protocol


class InvalidLogitsError(Exception):
    kind = protocol.ERROR_INVALID_LOGITS


def _as_numpy(logits: Any) -> Any:
    with suppress(TypeError, ValueError, RuntimeError):
        if (values := np.asarray(logits)).dtype.kind in "fiu":
            return values.astype(np.float32, copy=False)
    with suppress(AttributeError, BufferError, TypeError, ValueError, RuntimeError):
        return np.from_dlpack(logits, device="cpu").astype(np.float32, copy=False)
    kind = type(logits).__name__
    raise InvalidLogitsError(f"The runtime returned {kind}, which neither NumPy nor DLPack reads.")


def top(logits: Any, count: int, state: Any) -> dict[str, Any]:
    """The `count` largest logits, best first. Of equal ones the lowest id leads, as in argmax."""
    if mx := sys.modules.get("mlx.core"):
        logits = logits.astype(mx.float32) if isinstance(logits, mx.array) else logits
        mx.eval(logits if isinstance(logits, mx.array) else (), state)
    values = _as_numpy(logits)
    if values.ndim != 1 or values.size < 2:
        raise InvalidLogitsError(f"The logits have shape {values.shape}, not (vocab,).")

    count = min(count, len(values))
    ids = np.argpartition(values, -count)[-count:]  # NaN sorts last, so any NaN lands here
    ids = ids[np.lexsort((ids, -values[ids]))]
    best = values[ids]
    if not np.isfinite(best).all():
        raise InvalidLogitsError("The logits hold NaN or infinity.")
    return {"ids": ids.tolist(), "logits": best.tolist()}
