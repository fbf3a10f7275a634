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
from mlx_referee.measure.fidelity import OtherTokens

STANDARD_ERRORS = 3.3
SPARE_TOKENS = 2
"""Allowed beyond that, since a count with a small mean has a long tail."""
CAP = 6.0
"""In a mean, no gap counts for more than this many usual errors."""
_LEVELS = 32
_GRID = 256
_DIFFERENCE = math.sqrt(2 * TOP_LOGITS / (TOP_LOGITS - 1))
"""The spread of a difference of two logits, over an error whose mean has been taken off."""


@dataclass(frozen=True)
class GapLimits:
    """How many tokens may differ from the reference's sample, and what their gaps may sum to."""

    allowed: OtherTokens
    cap: float

    def tally(self, gaps: NDArray[np.float64]) -> OtherTokens:
        capped = np.minimum(gaps, self.cap)
        return OtherTokens(tokens=int(np.count_nonzero(gaps)), gaps=float(capped.sum()))

    def allows(self, found: OtherTokens) -> bool:
        return found.tokens <= self.allowed.tokens and found.gaps <= self.allowed.gaps


def gap_limits(
    margins: NDArray[np.float64],
    baseline_errors: NDArray[np.float64],
    baseline_gaps: NDArray[np.float64],
    usual: float,
    budget: float,
) -> GapLimits:
    """Work out what rounding explains.

    `margins` has, for each of the candidate's tokens, the reference's best less second best.
    """
    chances = _chances_of_another_token(margins, baseline_errors, usual)
    cap = CAP * usual
    sizes = np.minimum(margins, cap)
    seen = np.minimum(baseline_gaps, cap)
    count = budget * max(chances.sum(), np.count_nonzero(seen))
    total = budget**2 * max((chances * sizes).sum(), seen.sum())
    variance = max((chances * sizes**2).sum(), np.square(seen).sum())
    allowed = OtherTokens(
        tokens=int(count + STANDARD_ERRORS * math.sqrt(count)) + SPARE_TOKENS,
        gaps=float(total + STANDARD_ERRORS * math.sqrt(variance) + cap),
    )
    return GapLimits(allowed, cap)


def _chances_of_another_token(
    margins: NDArray[np.float64], baseline_errors: NDArray[np.float64], usual: float
) -> NDArray[np.float64]:
    """Take errors that vary as the baseline's do, at the usual size, against each margin."""
    levels = np.quantile(baseline_errors, (np.arange(_LEVELS) + 0.5) / _LEVELS)
    size = math.sqrt(np.square(levels).mean())
    scaled = levels * usual / size if size else np.array([usual])
    spreads = _DIFFERENCE * np.maximum(scaled, usual / 100)
    grid = np.linspace(0, 6 * spreads.max(), _GRID)
    tails = np.vectorize(math.erfc)(grid[:, None] / spreads / math.sqrt(2)) / 2
    chances: NDArray[np.float64] = np.interp(margins, grid, tails.mean(axis=1), right=0)
    return chances
