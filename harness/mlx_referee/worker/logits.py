"""Forces a runtime's lazy logits, and reduces them to the few that a reply carries."""

from typing import Any

import mlx.core as mx
import numpy as np

from mlx_referee import protocol


class InvalidLogitsError(Exception):
    kind = protocol.ERROR_INVALID_LOGITS


def top(logits: object, count: int, state: Any) -> dict[str, Any]:
    """The `count` largest logits, best first. Of equal ones the lowest id leads, as in argmax."""
    if not isinstance(logits, mx.array):
        raise InvalidLogitsError(f"The runtime returned {type(logits).__name__}, not an mx.array.")
    if logits.ndim != 1 or logits.size < 2:
        raise InvalidLogitsError(f"The logits have shape {logits.shape}, not (vocab,).")
    wide = logits.astype(mx.float32)
    mx.eval(wide, state)
    values = np.asarray(wide)
    count = min(count, len(values))
    ids = np.argpartition(values, -count)[-count:]  # NaN sorts last, so any NaN lands here
    ids = ids[np.lexsort((ids, -values[ids]))]
    best = values[ids]
    if not np.isfinite(best).all():
        raise InvalidLogitsError("The logits hold NaN or infinity.")
    return {"ids": ids.tolist(), "logits": best.tolist()}
