from statistics import geometric_mean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_referee.measure.scenarios.latency import reader_pace

PREFILL, STEP = 3.0, 0.1
TIMES = st.floats(0, 100)


def steady(tokens, step=STEP, prefill=PREFILL):
    return prefill + step * np.arange(tokens)


def speedup(arrivals, baseline=None):
    baseline = steady(len(arrivals)) if baseline is None else baseline
    return reader_pace(baseline, baseline) / reader_pace(arrivals, baseline)


@given(st.lists(st.tuples(TIMES, TIMES, TIMES), min_size=2, max_size=40))
def test_no_delay_of_any_tokens_improves_the_pace(rows):
    baseline_gaps, gaps, delays = np.array(rows).T
    baseline, arrivals = np.cumsum(baseline_gaps), np.cumsum(gaps)
    delayed = np.maximum.accumulate(arrivals + delays)
    assert reader_pace(delayed, baseline) >= reader_pace(arrivals, baseline)


def test_one_reply_that_ends_before_the_baselines_begins_cannot_carry_a_run():
    assert speedup(steady(12, prefill=0.1)) == pytest.approx(10)


def test_noise_in_a_prefill_that_is_hundreds_of_steps_long_does_not_fail_unchanged_code():
    prefills = np.random.default_rng(0).lognormal(np.log(PREFILL), 0.02, size=(400, 2))
    ratios = [speedup(steady(96, 0.005, own), steady(96, 0.005, other)) for own, other in prefills]
    assert geometric_mean(ratios) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(("tokens", "most"), [(8, 0.7), (100, 0.11), (256, 0.05)])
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
