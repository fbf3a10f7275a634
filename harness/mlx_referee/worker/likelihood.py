"""Says how likely a token is, for the reference's reading of timed text."""

from collections.abc import Sequence

import numpy as np

from mlx_referee.completions import FAR
from mlx_referee.sampling import Floats


def logprobs_of(token: int, logits: Floats, temperatures: Sequence[float]) -> list[float]:
    shifted = logits - logits.max()
    logprobs = [
        shifted[token] / temperature - np.log(np.exp(shifted / temperature).sum())
        for temperature in temperatures
    ]
    return [float(each) for each in np.nan_to_num(logprobs, nan=-FAR, neginf=-FAR)]
