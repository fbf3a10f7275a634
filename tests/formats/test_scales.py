import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_referee.formats import scales
from mlx_referee.formats.scales import Scale

ALL = {name: scale for name, scale in vars(scales).items() if isinstance(scale, Scale)}
ANY_SCALE = st.sampled_from(list(ALL.values()))
VALUES = st.just(0.0) | st.floats(-30, 18).map(lambda power: 10**power)


@pytest.mark.parametrize("name", ALL)
def test_a_scale_rises_from_its_least_value_to_its_most(name):
    scale = ALL[name]
    values = list(scale)
    assert values == sorted(values)
    assert values[scale.has_zero] == scale.least
    assert values[-1] == pytest.approx(scale.most, rel=0.01)


@given(ANY_SCALE, VALUES, VALUES)
def test_rounding_keeps_the_order_and_changes_nothing_a_second_time(scale, first, second):
    low, high = map(scale.round, sorted((first, second)))
    assert low <= high
    assert scale.round(low) == low


@given(st.floats(0.01, 10), st.floats(0.97, 1.03))
def test_rounding_never_carries_a_speedup_across_its_floor(floor, factor):
    speedup = max(floor * factor, 0.01)
    for scale in (scales.SPEEDUP, scales.SCENARIO_SPEEDUP, scales.LATENCY_SPEEDUP):
        assert (scale.round(speedup, floor) >= floor) == (speedup >= floor)


@given(st.floats(0.01, 100))
def test_rounding_moves_a_speedup_and_an_interval_only_a_little(value):
    assert scales.SPEEDUP.round(value) == pytest.approx(value, rel=0.0003)
    assert scales.SCENARIO_SPEEDUP.round(value) == pytest.approx(value, rel=0.001)
    assert value / 100 <= scales.SCORE_MARGIN.round(value / 100) <= 1.02 * value / 100
