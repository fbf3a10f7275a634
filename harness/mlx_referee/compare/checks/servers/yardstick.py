"""How far two greedy replies are apart, and how far rounding alone may put them. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from mlx_referee.compare.checks.agreement import distance_between
from mlx_referee.completions import Piece

ROOM = 2.0
"""Honest builds differ by up to 1.5 times as much as one of them differs from itself."""
_FEW_TOKENS = 2
"""The median of few tokens is uncertain, so it counts as if this many more had agreed."""
_ONE_TOKEN = 8
"""One token may be this many times as far off as the median may."""
_AGREEING_TEXT = 8


@dataclass(frozen=True, kw_only=True)
class Rounding:
    """What one type of weights explains. `benchmarks.servers rounding` measures it."""

    floor: float
    cap: float
    """A side that disagrees with itself by more is broken."""
    partings: float
    """The share of tokens at which two greedy texts may part."""

    def limit(self, own_error: float) -> float:
        """A faulty yardstick widens no limit."""
        return max(ROOM * own_error, self.floor) if own_error <= self.cap else self.floor


_BY_LEAST_BITS = {
    24: Rounding(floor=0.008, cap=0.03, partings=0.04),
    12: Rounding(floor=0.02, cap=0.25, partings=0.1),
    7: Rounding(floor=0.15, cap=0.3, partings=0.15),
    0: Rounding(floor=0.15, cap=0.4, partings=0.15),
}
WITH_OTHER_OPTIONS = 1.5
"""The cap for a HEAD with options of its own, which may quantise its cache."""


def rounding_of(bits: float) -> Rounding:
    return next(rounding for least, rounding in _BY_LEAST_BITS.items() if bits >= least)


Pair = tuple[Sequence[Piece], Sequence[Piece]]
"""Two replies to one prompt."""


def until_they_part(pair: Pair) -> list[tuple[Piece, Piece]]:
    """Include the position at which they part, where both had still read the same."""
    together = []
    for one, other in zip(*pair, strict=False):
        together.append((one, other))
        if one.token != other.token:
            break
    return together


def logprob_error(pairs: Sequence[Pair]) -> float | None:
    """Take the worst request's, since a fault may be in one row of a batch."""
    errors = []
    for pair in pairs:
        distances = [
            _distance(one, other)
            for one, other in until_they_part(pair)
            if (one.top_ids and other.top_ids) or _is_a_telling_parting(one, other)
        ]
        if count := len(distances):
            errors.append(median(distances) * count / (count + _FEW_TOKENS))
            errors.append(max(distances) / _ONE_TOKEN)
    return max(errors, default=None)


def parting_share(pairs: Sequence[Pair]) -> float:
    """With no log-probabilities a tie cannot be told from a fault, but ties are rare."""
    positions = [each for pair in pairs for each in until_they_part(pair)]
    partings = sum(one.token != other.token for one, other in positions)
    return partings / (len(positions) + _AGREEING_TEXT)


def _is_a_telling_parting(one: Piece, other: Piece) -> bool:
    """A server may give no log-probabilities with a draft that it accepted."""
    return one.token != other.token and bool(one.top_ids or other.top_ids)


def _distance(one: Piece, other: Piece) -> float:
    """Each of two tied tokens may be off, so the gap between them counts half."""
    if not one.top_ids:
        return _distance(other, one)
    values = dict(zip(one.top_ids, one.top_logprobs, strict=True))
    least = one.top_logprobs[-1]
    gap = abs(values.get(one.token, least) - values.get(other.token, least))
    return max(distance_between(one, other), gap / 2)
