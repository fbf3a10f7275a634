"""What someone who reads a reply as it is written notices. Pure."""

import numpy as np
from numpy.typing import NDArray

Arrivals = NDArray[np.float64]
"""When each of a reply's tokens came, in seconds from its request."""

HEAD_START_TOKENS = 8
HEAD_START_SHARE = 0.1
"""A reader lets so many tokens pass, and as many more as fit in this share of the first's wait.

Without that, the second token alone would set the pace. The noise in a prefill's time, which can be
many steps long, would then fail a runtime that has not changed.
"""
MOST_SPEEDUP = 10
"""Or one reply that ends before the baseline's begins would outweigh all the others."""
_INSTANT = 1e-8


def reader_pace(arrivals: Arrivals, baseline: Arrivals) -> float:
    """Return the fewest seconds a token at which a reader of a reply never has to wait.

    The reader sets out at the baseline's first token, in which the runtime has no say. So no token
    can improve the pace by coming later, as it could shorten the gap that follows it.
    """
    start = baseline[0]
    usual_step = max((baseline[-1] - start) / (len(baseline) - 1), _INSTANT)
    head_start = HEAD_START_TOKENS + HEAD_START_SHARE * start / usual_step
    due_after = head_start + np.arange(len(baseline))

    def pace(times: Arrivals) -> float:
        return float(np.max((times - start) / due_after))

    return max(pace(arrivals), pace(baseline) / MOST_SPEEDUP, _INSTANT)
