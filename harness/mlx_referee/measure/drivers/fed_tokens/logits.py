"""Reduces a whole vector of logits to what is kept of it: its top, and a sketch of all of it."""

import hashlib
import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from mlx_referee.errors import Code, RunError
from mlx_referee.formats.golden import SKETCH_SIZE, TOP_LOGITS
from mlx_referee.measure.accuracy import FloatType
from mlx_referee.sampling import Floats, best_tokens, widen_bfloat16

KEPT_LOGITS = 40
DEEPEST = 80.0
"""A logit further than this under the best one counts as this far. So -inf is a value too."""


@dataclass(frozen=True, slots=True)
class Reading:
    """One reply. `ids` and `logits` are its best tokens, best first and, if equal, lowest first."""

    ids: tuple[int, ...]
    logits: tuple[float, ...]
    sketch: tuple[float, ...]
    size: int


def read_logits(raw: memoryview, float_type: FloatType, sketch_seed: str) -> Reading:
    """Sketches can be compared only if they have the same seed."""
    if float_type == "bfloat16":
        values = widen_bfloat16(np.frombuffer(raw, np.uint16))
    else:
        values = np.frombuffer(raw, float_type).astype(np.float32, copy=False)
    if len(values) < TOP_LOGITS:
        raise RunError(Code.INVALID_LOGITS, "There are too few logits for a vocabulary.")
    if not abs(values.max()) < 1e30:  # NaN anywhere makes the maximum NaN
        raise RunError(Code.INVALID_LOGITS, "The logits hold NaN or infinity.")
    ids = best_tokens(values, KEPT_LOGITS)
    top = np.maximum(values[ids], -1e30)
    return Reading(
        ids=tuple(ids.tolist()),
        logits=tuple(top.tolist()),
        sketch=_sketch(values, top[0], sketch_seed),
        size=len(values),
    )


def _sketch(values: Floats, best: float, seed: str) -> tuple[float, ...]:
    """Make a few sums that between them take in every logit, less the mean.

    Each logit has a sign that the seed decides. The mean square difference of two sketches
    estimates that of the two whole vectors. A worker that does not know the seed can match it only
    by being right.

    No matrix product here: NumPy's BLAS would leave threads spinning beside the worker.
    """
    count = len(values)
    terms = np.maximum(values, best - DEEPEST)
    terms -= terms.mean()
    terms *= _signs(seed, count)
    whole = count // SKETCH_SIZE * SKETCH_SIZE
    sums = terms[:whole].reshape(SKETCH_SIZE, -1).sum(axis=1)
    sums[: count - whole] += terms[whole:]
    return tuple((sums / math.sqrt(count / SKETCH_SIZE)).tolist())


@lru_cache(maxsize=4)
def _signs(seed: str, count: int) -> Floats:
    digest = hashlib.shake_256(seed.encode()).digest(count // 8 + 1)
    bits = np.unpackbits(np.frombuffer(digest, np.uint8))[:count]
    return bits.astype(np.float32) * 2 - 1
