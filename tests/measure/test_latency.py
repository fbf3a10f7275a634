import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_referee.measure.latency import reader_pace

PREFILL, STEP = 3.0, 0.1
TIMES = st.floats(0, 100)


def steady(tokens, step=STEP, prefill=PREFILL):
    return prefill + step * np.arange(tokens)


def speedup(arrivals):
    return reader_pace(steady(len(arrivals)), PREFILL) / reader_pace(arrivals, PREFILL)


@given(st.lists(st.tuples(TIMES, TIMES), min_size=2, max_size=40), TIMES)
def test_no_delay_of_any_tokens_improves_the_pace(gaps_and_delays, start):
    gaps, delays = np.array(gaps_and_delays).T
    arrivals = np.cumsum(gaps)
    delayed = np.maximum.accumulate(arrivals + delays)
    assert reader_pace(delayed, start) >= reader_pace(arrivals, start)


@pytest.mark.parametrize(("tokens", "most"), [(8, 0.65), (100, 0.09), (256, 0.04)])
@pytest.mark.parametrize("on_time", [0, 1])
def test_holding_tokens_back_until_the_end_is_far_slower(tokens, most, on_time):
    arrivals = steady(tokens)
    arrivals[on_time:] = arrivals[-1]
    assert speedup(arrivals) < most


@pytest.mark.parametrize("tokens", [2, 12, 256])
def test_steps_that_are_twice_as_fast_give_twice_the_pace(tokens):
    assert speedup(steady(tokens, STEP / 2)) == pytest.approx(2)


def test_a_prefill_that_is_late_or_early_by_a_step_is_no_bias():
    late, early = (speedup(steady(64, prefill=PREFILL + shift)) for shift in (STEP, -STEP))
    assert late * early == pytest.approx(1, abs=0.001)


def test_speculation_that_yields_four_tokens_at_a_time_keeps_its_gain():
    passes = np.ceil(np.arange(65) / 4)
    assert speedup(PREFILL + 1.3 * STEP * passes) == pytest.approx(4 / 1.3, rel=0.05)
