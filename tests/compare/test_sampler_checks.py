"""Our own answers for samplers, and the statistics that hold an engine to them."""

import math
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from mlx_referee.compare.checks import draws
from mlx_referee.compare.checks.checked_side import CheckSubject
from mlx_referee.compare.checks.sampler_definitions import penalised, probabilities
from mlx_referee.compare.checks.samplers import sampler_cases
from mlx_referee.compare.checks.stand_ins import WIDTH
from mlx_referee.completions import EngineTraits, SamplerSettings

CHANCES = np.array([0.4, 0.25, 0.2, 0.1, 0.05])
ORDER = ("logit_bias", "repetition_penalty", "presence_penalty", "frequency_penalty")
ORDER += ("no_repeat_ngram_size", "top_p", "min_p", "xtc_probability", "top_k", "temperature")
TRAITS = EngineTraits(float_type="float32", sampler_order=ORDER, penalty_context=3)


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"top_k": 3}, [0, 1, 2]),
        ({"top_p": 0.9}, [0, 1, 2, 3]),
        ({"top_p": 0.1}, [0]),
        ({"min_p": 0.55}, [0, 1]),
        ({"min_p": 0.9, "min_tokens_to_keep": 3}, [0, 1, 2]),
        ({"xtc_probability": 1.0, "xtc_threshold": 0.15}, [2, 3, 4]),
        ({"xtc_probability": 1.0, "xtc_threshold": 0.15, "xtc_special_tokens": (0,)}, [0, 2, 3, 4]),
        ({"xtc_probability": 1.0, "xtc_threshold": 0.15, "top_k": 2}, [2, 3]),
    ],
)
def test_each_filter_keeps_the_tokens_that_its_definition_says(settings, kept):
    found = probabilities(np.log(CHANCES), SamplerSettings(temperature=1, **settings), TRAITS)
    assert np.flatnonzero(found).tolist() == kept
    assert found[kept] == pytest.approx(CHANCES[kept] / CHANCES[kept].sum())


@pytest.mark.parametrize(
    ("settings", "right"),
    [
        ({"repetition_penalty": 2.0}, [1, -2, 3]),
        ({"repetition_penalty": 2.0, "repetition_context_size": 4}, [1, -2, 1.5]),
        ({"presence_penalty": 0.5}, [1.5, -1.5, 3]),
        ({"frequency_penalty": 0.5}, [1, -1.5, 3]),
        ({"logit_bias": ((1, 3.0),), "repetition_penalty": 2.0}, [1, 1, 3]),
        ({"no_repeat_ngram_size": 2}, [2, -math.inf, 3]),
    ],
)
def test_each_penalty_sees_its_context(settings, right):
    found = penalised(np.array([2.0, -1, 3]), [2, 0, 1, 0], SamplerSettings(**settings), TRAITS)
    assert found.tolist() == right


@pytest.mark.parametrize(("count", "chance"), [(0, 0.05), (90, 0.1), (60, 0.31), (3, 1e-4)])
def test_the_bound_is_never_under_the_exact_chance(count, chance):
    exact = min(stats.binom.cdf(count, 384, chance), stats.binom.sf(count - 1, 384, chance))
    assert exact <= math.exp(-draws.surprise(count, 384, chance)) * (1 + 1e-9)


def test_all_the_samplers_cases_together_raise_under_one_false_alarm_in_a_thousand():
    cases = sampler_cases(CheckSubject("a stand-in", Path()))
    drawings = sum(len(case.drawings) for case in cases)
    ways_to_fail = 2 * WIDTH + 1  # too often or too seldom for each token, or twins
    assert drawings * ways_to_fail * draws.FALSE_ALARM < 1e-3


def test_sound_draws_pass_and_a_little_more_heat_does_not():
    random = np.random.default_rng(0)
    hotter = CHANCES ** (1 / 1.15) / (CHANCES ** (1 / 1.15)).sum()
    assert not any(
        draws.counts_fault(random.multinomial(384, CHANCES), CHANCES) for _ in range(2000)
    )
    assert "are right" in draws.counts_fault(random.multinomial(40_000, hotter), CHANCES)
    assert "none is right" in draws.counts_fault([383, 1], np.array([1.0, 0.0]))
