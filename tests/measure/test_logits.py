import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_referee.errors import Code, RunError
from mlx_referee.measure.drivers.fed_tokens.logits import KEPT_LOGITS, read_logits
from support.replies import SEED, read


@given(st.integers(8, 5000), st.sampled_from([0, 1, 6]), st.integers(0, 10**6))
def test_the_top_is_what_a_full_stable_sort_gives(size, decimals, seed):
    values = np.random.default_rng(seed).normal(size=size).round(decimals).astype(np.float32)
    assert list(read(values).ids) == np.argsort(-values, kind="stable")[:KEPT_LOGITS].tolist()


def test_16_bit_logits_are_read_as_their_values():
    values = np.arange(-50, 51, dtype=np.float32) / 4
    wide = read(values)
    for kind, raw in (
        ("float16", values.astype(np.float16)),
        ("bfloat16", (values.view(np.uint32) >> 16).astype(np.uint16)),
    ):
        narrow = read_logits(memoryview(raw.tobytes()), kind, SEED)
        assert (narrow.ids, narrow.logits, narrow.sketch) == (wide.ids, wide.logits, wide.sketch)


@pytest.mark.parametrize("size", [1001, 152_064])
def test_sketches_estimate_the_distance_between_whole_vectors(size):
    random = np.random.default_rng(0)
    values = random.normal(scale=3, size=size)
    moved = (values + 7 + random.normal(scale=0.1, size=size) for _ in range(60))
    distances = [np.subtract(read(each).sketch, read(values).sketch) for each in moved]
    assert np.sqrt(np.mean(np.square(distances))) == pytest.approx(0.1, rel=0.1)


def test_every_token_is_in_the_sketch_and_the_seed_decides_how():
    values = np.zeros(21, np.float32)
    assert all(read(values - np.eye(21)[n]).sketch != read(values).sketch for n in range(21))
    raw = memoryview(np.arange(64, dtype=np.float32).tobytes())
    assert read_logits(raw, "float32", "a").sketch != read_logits(raw, "float32", "b").sketch


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("place", [0, 600, 1024])
def test_nan_or_infinity_anywhere_is_invalid_but_minus_infinity_is_a_value(bad, place):
    values = np.arange(1025.0)
    values[place] = -np.inf
    assert np.isfinite(read(values).sketch).all()
    values[place] = bad
    with pytest.raises(RunError) as raised:
        read(values)
    assert raised.value.code is Code.INVALID_LOGITS
