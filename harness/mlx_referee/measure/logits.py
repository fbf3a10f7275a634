"""Reduces a whole vector of logits to what is kept of it: its top, and a sketch of all of it."""

import hashlib
import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from mlx_referee.errors import Code, RunError
from mlx_referee.formats.golden import SKETCH_SIZE, TOP_LOGITS
from mlx_referee.sampling import Floats, best_tokens, widen_bfloat16

Kind = Literal["float32", "float16", "bfloat16"]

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
    kind: Kind


class LogitReader:
    """Reads vectors with one seed, so that their sketches can be compared.

    A sketch is a few sums that between them take in every logit, less the mean, each with a sign
    that the seed decides. The mean square difference of two sketches estimates that of the two
    whole vectors. A worker that does not know the seed can match it only by being right.
    """

    def __init__(self, seed: str) -> None:
        self._seed = seed.encode()
        self._signs: Floats = np.empty(0, np.float32)

    def read(self, raw: memoryview, kind: Kind) -> Reading:
        if kind == "bfloat16":
            values = widen_bfloat16(np.frombuffer(raw, np.uint16))
        else:
            values = np.frombuffer(raw, kind).astype(np.float32, copy=False)
        if len(values) < TOP_LOGITS:
            raise RunError(Code.INVALID_LOGITS, "There are too few logits for a vocabulary.")
        if not abs(values.max()) < 1e30:  # NaN anywhere makes the maximum NaN
            raise RunError(Code.INVALID_LOGITS, "The logits hold NaN or infinity.")
        ids = best_tokens(values, KEPT_LOGITS)
        top = np.maximum(values[ids], -1e30)
        sketch = self._sketch(values, top[0])
        return Reading(tuple(ids.tolist()), tuple(top.tolist()), sketch, len(values), kind)

    def _sketch(self, values: Floats, best: float) -> tuple[float, ...]:
        """Sum the logits up.

        No matrix product here: NumPy's BLAS would leave threads spinning beside the worker.
        """
        count = len(values)
        if len(self._signs) != count:
            bits = np.frombuffer(hashlib.shake_256(self._seed).digest(count // 8 + 1), np.uint8)
            self._signs = np.unpackbits(bits)[:count].astype(np.float32) * 2 - 1
        terms = np.maximum(values, best - DEEPEST)
        terms -= terms.mean()
        terms *= self._signs
        whole = count // SKETCH_SIZE * SKETCH_SIZE
        sums = terms[:whole].reshape(SKETCH_SIZE, -1).sum(axis=1)
        sums[: count - whole] += terms[whole:]
        return tuple((sums / math.sqrt(count / SKETCH_SIZE)).tolist())
