import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_referee.contest.tracks.speed.rules import tolerance_key
from mlx_referee.errors import Code
from mlx_referee.formats.golden import Step
from mlx_referee.measure.fidelity import FidelityRule
from mlx_referee.measure.runtime import Top

LOGITS = np.array([9, 8.99, 7, 6, 5, 4, 3, 2, 1.995, 0])


def top_of(logits):
    ids = np.argsort(-logits, kind="stable")[:8]
    return Top(tuple(ids.tolist()), tuple(logits[ids].tolist()))


def step_of(logits):
    top = top_of(logits)
    return Step(expected=top.ids[0], fed=0, top_ids=top.ids, top_logits=top.logits)


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({}, None),
        ({0: 8.993, 1: 8.998}, None),  # a near-tie falls the other way
        ({7: 1.996, 8: 2.001}, None),  # and so does the last place
        ({2: 9.5}, Code.WRONG_TOKEN),
        ({9: 9.5}, Code.WRONG_TOKEN),
        ({3: 6.02}, Code.LOGIT_DRIFT),
        ({1: 9.5}, Code.LOGIT_DRIFT),  # an accepted token, for the wrong reason
        ({4: -5}, Code.LOGIT_DRIFT),  # a golden token drops out of the list
        ({9: 6.5}, Code.LOGIT_DRIFT),  # a stranger enters it
    ],
)
def test_what_passes_and_what_fails(changes, fault):
    given_logits = LOGITS.copy()
    given_logits[list(changes)] = list(changes.values())
    assert FidelityRule(0.01).compare(step_of(LOGITS), top_of(given_logits)).fault is fault


def test_answering_with_the_best_token_alone_does_not_pass():
    assert (
        FidelityRule(0.01).compare(step_of(LOGITS), Top((0,), (9.0,))).fault is Code.INVALID_LOGITS
    )


@given(st.integers(0, 10**6))
def test_logits_within_the_tolerance_always_pass_however_they_reorder(seed):
    random = np.random.default_rng(seed)
    logits = random.normal(scale=0.1, size=30)
    moved = logits + random.uniform(-0.01, 0.01, size=30)
    assert FidelityRule(0.01).compare(step_of(logits), top_of(moved)).fault is None


def test_a_gpu_on_either_side_selects_the_wider_tolerance():
    assert tolerance_key("cpu", "cpu") == "tolerance"
    assert tolerance_key("cpu", "metal") == tolerance_key("cuda", "cpu") == "gpu_tolerance"
