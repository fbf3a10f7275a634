"""Whether one score beats another, and the ranks that follow."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mlx_referee.contest.tracks import track_of
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.score import Score


class Measure(NamedTuple):
    """A value and its 95% interval."""

    value: float
    low: float
    high: float


PARITY = Measure(1, 1, 1)


def starting_line(document: Challenge | Score) -> Measure:
    """Return what a season's first record has to beat."""
    par = track_of(document).traits.par
    return Measure(par, par, par)


def measure_of(score: Score | None) -> Measure | None:
    if score is None or score.score is None:
        return None
    return Measure(score.score, *(score.score_ci95 or (score.score, score.score)))


def beats(one: Measure, other: Measure, widening: float = 1) -> bool:
    """Whether the 95% interval of the difference, widened, lies above zero.

    The runs are independent, so the two margins that face each other add in quadrature.
    """
    margin = math.hypot(one.value - one.low, other.high - other.value)
    return one.value - other.value > widening * margin


def widening_for(confirmation: int) -> float:
    """How much wider the margin is for the nth confirmation against one holder.

    At a fixed margin, enough tries make a lucky one certain. This one grows fast enough that,
    with five degrees of freedom or more, the chances of all possible tries sum to under 5%.
    """
    return math.sqrt(confirmation)


def shared_ranks(measures: Sequence[Measure]) -> list[int]:
    """For measures in their order on the board. Each shares the rank of its group's first.

    "Within the noise" is not transitive. Comparing neighbours would chain a whole board into one
    rank, so a group ends at the first measure that its leader beats.
    """
    ranks, leader = [], 0
    for place, measure in enumerate(measures):
        if beats(measures[leader], measure):
            leader = place
        ranks.append(leader + 1)
    return ranks
