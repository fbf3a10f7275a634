"""Free generation as a runtime sees it: requests, their shared noise, and exact sampling."""

import hashlib
import struct
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from threading import get_ident
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

REPORTED_LOGITS = 8
NOISE_OFFSETS = 1 << 20
_COLUMNS = 512
_SIGN_BIT = 0x8000
_TAKEN = 0xFFFF
"""As 16 bits, it is below 0 if they have a sign, and above all else if they have none."""
_pack_halves = struct.Struct(f"<{REPORTED_LOGITS}H").pack
_pack_upper_halves = struct.Struct("<" + "xxH" * REPORTED_LOGITS).pack
_unpack_float16 = struct.Struct(f"<{REPORTED_LOGITS}e").unpack
_unpack_float32 = struct.Struct(f"<{REPORTED_LOGITS}f").unpack


def noise_table(seed: str, vocabulary: int) -> Floats:
    """Return standard Gumbel values. They come from a hash, so every NumPy gives the same ones."""
    raw = hashlib.shake_128(seed.encode()).digest(4 * (NOISE_OFFSETS + vocabulary))
    uniform = (np.frombuffer(raw, "<u4") + 0.5) / 2**32
    table: Floats = (-np.log(-np.log(uniform))).astype(np.float32)
    return table


@dataclass(frozen=True, eq=False)
class Request:
    """A prompt, after which exactly `max_tokens` tokens are wanted.

    The token at each position is `argmax(logits / temperature + noise(position))`. At temperature
    0 it is `argmax(logits + noise(position))`, and the noise only rules out the stop tokens.
    """

    tokens: list[int]
    max_tokens: int
    temperature: float
    _table: Floats = field(repr=False)
    _offsets: Sequence[int] = field(repr=False)
    _stop_tokens: Sequence[int] = field(repr=False)

    def noise(self, position: int) -> Floats:
        """Return a new array of shape (vocab,). Position 0 is the first output.

        A loop that works ahead may ask beyond the last position, and gets the last one's.
        """
        return self._noise_times(1, position, out=None)

    def scaled_noise(self, position: int, out: Floats | None = None) -> Floats:
        """Return the noise times the temperature. The token is `argmax(logits + scaled_noise)`.

        An earlier result may be given as `out`, to be written over. That is quicker than a new one.
        """
        return self._noise_times(self.temperature, position, out)

    def _noise_times(self, factor: float, position: int, out: Floats | None) -> Floats:
        size = len(self._table) - NOISE_OFFSETS
        start = self._offsets[min(position, self.max_tokens - 1)]
        noise = np.empty(size, np.float32) if out is None else out
        if self.temperature:
            np.multiply(self._table[start : start + size], factor, noise)
        else:
            noise.fill(0)
        for token in self._stop_tokens:
            noise[token] = -np.inf
        return noise


class Token(NamedTuple):
    """An output token. `request` is an index into `requests`.

    `top_ids` and `top_logits` are the eight best raw logits, best first. Log-probabilities will do.
    """

    request: int
    id: int
    top_ids: Sequence[int]
    top_logits: Sequence[float]

    @classmethod
    def from_logits(cls, request: int, id: int, logits: Any) -> "Token":
        """Make a token whose top is found in `logits`, an array of shape (vocab,)."""
        # A GPU's step is short, and widening all of its logits would take longer than the search.
        mx = sys.modules.get("mlx.core")
        if mx and type(logits) is mx.array:
            view = memoryview(logits)
            widen = _WIDEN_BY_FORMAT.get(view.format)
            if widen and view.ndim == 1 and len(view) >= REPORTED_LOGITS:
                top_ids, bits = _halves_search(len(view), get_ident()).best(view)
                return cls(request, id, top_ids, widen(bits))
        values = as_floats(logits)
        ids = best_tokens(values, REPORTED_LOGITS)
        return cls(request, id, ids.tolist(), values[ids].tolist())


class ReplayRow(NamedTuple):
    """What the reference makes of one token that a side wrote.

    `gap` is how far that token's noisy score lies under the `sample`'s, and `margin` how far the
    second best does.
    """

    sample: int
    sample_logit: float
    written_logit: float
    gap: float
    margin: float
    top_ids: list[int]
    top_logits: list[float]


def verify(
    requests: Sequence[Request], index: int, position: int, logits: Any, draft: Sequence[int] = ()
) -> list[Token]:
    """Sample exactly, and return the right tokens of a draft with the one that follows them.

    `logits` has one row for `position` of `requests[index]`, and one more after each draft token.
    The result has at least one token, and never runs past the request's end.
    """
    request = requests[index]
    tokens = []
    rows = as_floats(logits).reshape(len(draft) + 1, -1)
    for ahead, row in enumerate(rows[: request.max_tokens - position]):
        chosen = int(noisy_scores(request, position + ahead, row).argmax())
        tokens.append(Token.from_logits(index, chosen, row))
        if ahead == len(draft) or chosen != draft[ahead]:
            break
    return tokens


def noisy_scores(request: Request, position: int, logits: Floats) -> Floats:
    """Return the scores whose best is the sample, times the temperature, so in units of logits."""
    scores = request.scaled_noise(position)
    scores += logits
    return scores


def as_floats(array: Any) -> Floats:
    """NumPy has no bfloat16, so MLX's is widened here, where no kernel has to be launched."""
    if str(getattr(array, "dtype", "")) == "mlx.core.bfloat16":
        halves = np.frombuffer(memoryview(array).tobytes(), np.uint16)
        return widen_bfloat16(halves).reshape(array.shape)
    return np.asarray(array, np.float32)


def widen_bfloat16(halves: NDArray[np.uint16]) -> Floats:
    words = halves.astype(np.uint32)
    words <<= 16
    return words.view(np.float32)


class _HalvesSearch:
    """Finds the best of some 16-bit floats. It keeps its buffer, since a new one can be slow."""

    def __init__(self, size: int) -> None:
        copy = bytearray(2 * size)
        self._bytes = memoryview(copy)
        self._halves = self._bytes.cast("H")
        # Read as integers, floats with no sign are in order, and those with one are in reverse.
        self._best_without_sign = np.frombuffer(copy, np.int16).argmax
        self._best_with_sign = np.frombuffer(copy, np.uint16).argmin
        self._had_no_positives = False
        """Log-probabilities have none, and so they need only the second kind of search."""

    def best(self, logits: memoryview) -> tuple[list[int], list[int]]:
        """Return their ids and their bits, best first."""
        self._bytes[:] = logits.cast("B") if logits.c_contiguous else logits.tobytes()
        halves = self._halves
        find_best = self._best_with_sign if self._had_no_positives else self._best_without_sign
        ids: list[int] = []
        bits: list[int] = []
        while len(ids) < REPORTED_LOGITS:
            best = int(find_best())
            if find_best is self._best_with_sign:
                if halves[best] < _SIGN_BIT and (ids or halves[best]):  # the first may be 0
                    self._had_no_positives = False
                    return self.best(logits)
            elif halves[best] >= _SIGN_BIT:
                self._had_no_positives = not any(bits)
                find_best = self._best_with_sign
                continue
            ids.append(best)
            bits.append(halves[best])
            halves[best] = _TAKEN
        return ids, bits


@lru_cache(maxsize=16)
def _halves_search(size: int, thread: int) -> _HalvesSearch:
    """A runtime may make its tokens in several threads, which cannot share a buffer."""
    return _HalvesSearch(size)


def _float16_values(bits: list[int]) -> list[float]:
    return list(_unpack_float16(_pack_halves(*bits)))


def _bfloat16_values(bits: list[int]) -> list[float]:
    return list(_unpack_float32(_pack_upper_halves(*bits)))


_WIDEN_BY_FORMAT = {"e": _float16_values, "bfloat16": _bfloat16_values}


def best_tokens(values: Floats, count: int) -> NDArray[np.intp]:
    """Return the best ids, best first. The best of each column sets a bar that few others pass."""
    bar = -np.inf
    rows = len(values) // _COLUMNS
    if rows:
        bests = values[: rows * _COLUMNS].reshape(rows, _COLUMNS).max(axis=0)
        bar = np.partition(bests, -count)[-count]
    ids = np.flatnonzero(values >= bar)
    return ids[np.argsort(-values[ids], kind="stable")[:count]]
