"""Decides whether a side's tokens are the model's samples, as nearly as rounding lets them be.

Rounding makes an honest runtime take the second-best token now and then, where the two best
noisy scores are close. How often follows from those margins and from the usual logit error, so the
limits do not rest on the baseline's luck alone. Pure. docs/generate.md has the measurements.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mlx_referee.formats.golden import TOP_LOGITS

Values = NDArray[np.float64]

STANDARD_ERRORS = 3.3
SPARE_TOKENS = 2
"""Allowed beyond that, since a count with a small mean has a long tail."""
CAP = 6.0
"""In a mean, no gap counts for more than this many usual errors."""
_LEVELS, _GRID = 32, 256
_DIFFERENCE = math.sqrt(2 * TOP_LOGITS / (TOP_LOGITS - 1))
"""The spread of a difference of two logits, over an error whose mean has been taken off."""


@dataclass(frozen=True)
class GapLimits:
    """How many tokens may differ from the reference's sample, and what their gaps may sum to."""

    count: int
    total: float
    cap: float

    def tally(self, gaps: Values) -> tuple[int, float]:
        return int(np.count_nonzero(gaps)), float(np.minimum(gaps, self.cap).sum())


def gap_limits(
    margins: Values, baseline_errors: Values, baseline_gaps: Values, usual: float, budget: float
) -> GapLimits:
    """Work out what rounding explains.

    `margins` has, for each of the candidate's tokens, the reference's best less second best.
    """
    levels = np.quantile(baseline_errors, (np.arange(_LEVELS) + 0.5) / _LEVELS)
    own = math.sqrt(np.square(levels).mean())
    spreads = _DIFFERENCE * np.maximum(levels * usual / own if own else usual, usual / 100)
    grid = np.linspace(0, 6 * spreads.max(), _GRID)
    tails = np.vectorize(math.erfc)(grid[:, None] / np.atleast_1d(spreads) / math.sqrt(2)) / 2
    chances = np.interp(margins, grid, tails.mean(axis=1), right=0)

    cap = CAP * usual
    sizes, seen = np.minimum(margins, cap), np.minimum(baseline_gaps, cap)
    count = budget * max(chances.sum(), np.count_nonzero(seen))
    total = budget**2 * max((chances * sizes).sum(), seen.sum())
    variance = max((chances * sizes**2).sum(), np.square(seen).sum())
    return GapLimits(
        count=int(count + STANDARD_ERRORS * math.sqrt(count)) + SPARE_TOKENS,
        total=float(total + STANDARD_ERRORS * math.sqrt(variance) + cap),
        cap=cap,
    )
