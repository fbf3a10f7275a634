"""What someone who reads a reply as it is written notices. Pure."""

import numpy as np
from numpy.typing import NDArray

HEAD_START = 8
"""How many tokens' time a reader lets pass before the first.

Without it, the reader's pace would be set by the second token alone. The noise in the time of a
long prefill, which can be as long as a step, would then fail a runtime that has not changed.
"""


def reader_pace(arrivals: NDArray[np.float64], start: float) -> float:
    """Return the fewest seconds a token at which a reader who sets out at `start` never waits.

    `start` is the time of the baseline's first token. The runtime has no say in that. So no token
    can improve the pace by coming later, as it could shorten the gap that follows it.
    """
    due_after = HEAD_START + np.arange(len(arrivals))
    return float(np.max((arrivals - start) / due_after))
