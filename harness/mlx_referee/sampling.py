"""Free generation as a runtime sees it: requests, their shared noise, and exact sampling."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

REPORTED_LOGITS = 8
NOISE_OFFSETS = 1 << 20
_COLUMNS = 512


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
        size = len(self._table) - NOISE_OFFSETS
        start = self._offsets[min(position, self.max_tokens - 1)]
        if self.temperature:
            noise = self._table[start : start + size].copy()
        else:
            noise = np.zeros(size, np.float32)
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
    scores = request.noise(position)
    scores *= request.temperature or 1
    scores += logits
    return scores


def as_floats(array: Any) -> Floats:
    """NumPy has no bfloat16, so MLX's is widened here, where no kernel has to be launched."""
    if str(getattr(array, "dtype", "")) == "mlx.core.bfloat16":
        halves = np.frombuffer(memoryview(array).tobytes(), np.uint16)
        return widen_bfloat16(halves).reshape(array.shape)
    return np.asarray(array, np.float32)


def widen_bfloat16(halves: NDArray[np.uint16]) -> Floats:
    return (halves.astype(np.uint32) << 16).view(np.float32)


def best_tokens(values: Floats, count: int) -> NDArray[np.intp]:
    """Return the best ids, best first. The best of each column sets a bar that few others pass."""
    bar = -np.inf
    rows = len(values) // _COLUMNS
    if rows:
        bests = values[: rows * _COLUMNS].reshape(rows, _COLUMNS).max(axis=0)
        bar = np.partition(bests, -count)[-count]
    ids = np.flatnonzero(values >= bar)
    return ids[np.argsort(-values[ids], kind="stable")[:count]]
