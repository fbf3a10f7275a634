"""Made-up vectors of logits, read and compared as a worker's would be."""

import numpy as np
from hypothesis import strategies as st

from mlx_referee.formats.golden import Case, GoldenStep
from mlx_referee.measure.drivers.fed_tokens.comparison import compare_readings
from mlx_referee.measure.drivers.fed_tokens.logits import read_logits
from mlx_referee.measure.drivers.fed_tokens.requests import FedRequest

SEED = "0" * 64
_MAGNITUDES = st.just(0.0) | st.integers(-40, 99).map(lambda power: 2.0**power)
SCALES = _MAGNITUDES.map(lambda size: size / 32)
OFFSETS = st.tuples(_MAGNITUDES, st.sampled_from([-1, 1])).map(lambda pair: pair[0] * pair[1])


def read(vector):
    return read_logits(memoryview(np.asarray(vector, np.float32).tobytes()), "float32", SEED)


def compared(reference, baseline, candidate, name="case"):
    """One case with a prompt of one token. Each argument has a row of logits for each step."""
    steps = [
        GoldenStep(
            expected=each.ids[0],
            fed=0,
            top_ids=each.ids[:8],
            top_logits=each.logits[:8],
            sketch=each.sketch,
        )
        for each in map(read, reference)
    ]
    case = Case(name=name, prompt_tokens=(0,), steps=tuple(steps))
    return compare_readings(
        FedRequest.of(case), 16, list(map(read, baseline)), list(map(read, candidate))
    )
