"""Holds each token that a server draws to the best tokens that it reports at that position."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlx_referee.compare.checks.case import SideReading
from mlx_referee.compare.checks.checked_side import CheckedSide
from mlx_referee.compare.checks.servers.behaviour import AnswerCase
from mlx_referee.completions import DeclinedError, Piece, SamplerSettings

FALSE_ALARMS = 1e-5
"""The chance, at most, that one rival explains an exact sampler's draws so much better."""
_BEST_TOKENS = 20
_NEAR = 0.01
"""Rounding may put a token on either side of a filter's edge that is this near, in nats."""
_LEAST_DRAWS = 4


class _Draw(NamedTuple):
    rank: int
    """From 0. A token that is not among the best ranks after them all."""
    kept: NDArray[np.float64]
    """The log-probabilities of the tokens that the filter keeps."""


@dataclass(frozen=True, kw_only=True, eq=False)
class FilterCase(AnswerCase):
    """It has one filter. Only top-k has a temperature, since servers apply that at other points."""

    sampling: SamplerSettings
    draws: int

    def describe(self) -> str:
        return f"{self.draws} tokens with {self.sampling.describe()}"

    def observe(self, side: CheckedSide) -> SideReading:
        reply = self.ask(
            side,
            max_tokens=self.draws,
            stops_at_end=False,
            sampling=self.sampling,
            logprobs=True,
            top_tokens=_BEST_TOKENS,
        )
        return read_draws(reply.pieces, self.sampling)


def read_draws(pieces: Sequence[Piece], sampling: SamplerSettings) -> SideReading:
    draws = [draw for piece in pieces if (draw := _draw(piece, sampling))]
    if len(draws) < _LEAST_DRAWS:
        raise DeclinedError("its best tokens do not show what a filter keeps")
    for draw in draws:
        if draw.rank >= len(draw.kept):
            return SideReading(False, f"draws another token where only {len(draw.kept)} are kept")

    def logprob(temperature: float, dropped: int) -> float:
        return sum(_logprob(draw, temperature, dropped) for draw in draws)

    rivals = {
        "as if it kept one token too few": logprob(sampling.temperature, dropped=1),
        "as if it kept only the best token": logprob(sampling.temperature, dropped=_BEST_TOKENS),
        "as if it had no temperature": logprob(1.0, dropped=0),
    }
    own = logprob(sampling.temperature, dropped=0)
    for rival, likelihood in rivals.items():
        if likelihood - own > -math.log(FALSE_ALARMS):
            return SideReading(False, f"draws {len(draws)} tokens {rival}")
    return SideReading(True, f"draws {len(draws)} tokens as it should")


def _draw(piece: Piece, sampling: SamplerSettings) -> _Draw | None:
    """Return None where the filter's edge is unclear, or lies beyond the best tokens."""
    if not piece.top_ids:
        return None
    best = np.array(piece.top_logprobs)
    counts = {_kept_count(best, sampling, shift) for shift in (-_NEAR, _NEAR)}
    count = min(counts)
    if len(counts) > 1 or count >= len(best) or best[count - 1] - best[count] < _NEAR:
        return None
    rank = piece.top_ids.index(piece.token) if piece.token in piece.top_ids else len(best)
    return _Draw(rank, best[:count])


def _kept_count(best: NDArray[np.float64], sampling: SamplerSettings, shift: float) -> int:
    if sampling.top_k:
        return sampling.top_k
    if sampling.min_p:
        return int((best - best[0] >= math.log(sampling.min_p) + shift).sum())
    return int((np.logaddexp.accumulate(best) < math.log(sampling.top_p) + shift).sum()) + 1


def _logprob(draw: _Draw, temperature: float, dropped: int) -> float:
    scores = draw.kept[: max(len(draw.kept) - dropped, 1)] / temperature
    if draw.rank >= len(scores):
        return -math.inf
    return float(scores[draw.rank] - np.logaddexp.reduce(scores))
