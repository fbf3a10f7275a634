import math

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from mlx_referee import ratio_estimate, session_estimate, weighted_score
from mlx_referee.stats import paired_estimate, t_critical

# Worked examples of the published method: sessions, then the figures that it gives for them.
PUBLISHED = [
    (
        [[50.148], [53.977, 52.951, 52.288, 52.056]],
        [[49.77], [44.575, 47.133, 45.736, 43.801]],
        (51.483000000000004, 50.148, 52.818),
        (1.0829264444882665, 1.0075949367088608, 1.1656707771248862),
    ),
    (
        [
            [51.203, 51.345, 51.119],
            [53.044, 52.517],
            [51.176],
            [50.506, 51.313, 50.197, 51.507],
            [50.876, 51.528],
        ],
        [[44.462, 46.042], [46.498, 43.783, 46.053], [45.83, 45.84]],
        (51.45231666666666, 51.01331666666667, 52.14796666666666),
        (1.1305578681380386, 1.1176401344443676, 1.1475046576789354),
    ),
    (
        [
            [47.767, 48.985, 46.842, 48.761],
            [49.471],
            [50.887, 52.751],
            [54.129, 54.125, 52.677],
            [51.463, 52.049, 51.839],
            [52.854],
            [51.798],
            [51.166, 48.972, 49.069, 48.988],
            [52.963],
            [50.149],
            [50.504, 48.694, 49.568],
            [51.541, 51.932],
        ],
        [
            [49.418, 48.841, 50.473],
            [47.561, 46.831, 46.817, 46.574],
            [46.58, 47.061, 48.862],
            [47.382],
            [50.526, 52.374, 51.485, 50.852],
            [45.74, 46.781],
            [50.558, 52.013],
            [45.828, 45.264],
            [45.866, 46.315, 45.35, 45.936],
            [49.741, 50.313, 49.906],
            [49.599, 49.105, 49.686, 48.057],
            [48.118],
        ],
        (51.12033333333334, 50.18116145833333, 52.0152671875),
        (1.0596891812873073, 1.0301717318143075, 1.0903301629541835),
    ),
]


@pytest.mark.parametrize(("current", "control", "mean", "ratio"), PUBLISHED)
def test_the_estimators_reproduce_the_published_figures(current, control, mean, ratio):
    one = session_estimate(current)
    both = ratio_estimate(current, control)
    assert (one.mean, *one.ci95) == pytest.approx(mean, rel=0, abs=1e-12)
    assert (both.ratio, *both.ci95) == pytest.approx(ratio, rel=0, abs=1e-12)
    assert (one.sessions, one.samples) == (len(current), sum(map(len, current)))
    assert (both.current, both.control) == (one, session_estimate(control))
    assert one.bootstrap_resamples == both.bootstrap_resamples == 10_000


def test_the_weighted_score_reproduces_the_published_figure():
    score = weighted_score(1.010791554504655, 1.0187907394591718)
    assert score == pytest.approx(1.0127854432595405, rel=0, abs=1e-12)


def test_drawing_all_resamples_at_once_equals_drawing_them_in_the_published_order():
    current = np.linspace(40, 60, 7)
    control = np.linspace(45, 50, 4)
    random = np.random.default_rng(260914)
    ratios = [
        current[random.integers(0, 7, 7)].mean() / control[random.integers(0, 4, 4)].mean()
        for _ in range(10_000)
    ]
    estimate = ratio_estimate(current[:, None], control[:, None])
    assert estimate.ci95 == pytest.approx(np.quantile(ratios, [0.025, 0.975]), abs=1e-12)


@pytest.mark.parametrize("sessions", [[], [[1.0]], [[1.0], []], [[1.0], [math.nan]]])
def test_incomplete_evidence_gives_no_estimate(sessions):
    with pytest.raises(ValueError, match="session"):
        session_estimate(sessions)


@pytest.mark.parametrize("speedup", [0, -1, math.nan, math.inf])
def test_an_impossible_speedup_has_no_score(speedup):
    with pytest.raises(ValueError, match="speedup"):
        weighted_score(speedup, 1)


@pytest.mark.parametrize("degrees", [*range(1, 32), 100, 999])
def test_the_t_quantile_agrees_with_scipy(degrees):
    assert t_critical(degrees) == pytest.approx(scipy.stats.t.ppf(0.975, degrees), rel=1e-9)


@given(st.lists(st.integers(500, 2000), min_size=2, max_size=30, unique=True))
def test_the_paired_interval_is_a_t_interval_on_log_ratios(thousandths):
    ratios = [value / 1000 for value in thousandths]
    expected = scipy.stats.ttest_1samp(np.log(ratios), 0).confidence_interval()
    estimate = paired_estimate(ratios)
    assert estimate.ci95 == pytest.approx(np.exp(expected), rel=1e-8)
    assert estimate.ratio == pytest.approx(scipy.stats.gmean(ratios))


def test_an_order_effect_leaves_the_error_only_where_it_cancels():
    ratios = [1.02, 0.98, 1.021, 0.981, 1.019, 0.979]
    assert paired_estimate(ratios, orders="ababab").ci95 == pytest.approx(
        (0.9987, 1.0009), abs=1e-4
    )
    assert paired_estimate(ratios[:5], orders="ababa") == paired_estimate(ratios[:5])
