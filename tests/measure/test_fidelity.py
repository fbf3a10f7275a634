import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from mlx_referee.errors import Code, RunError
from mlx_referee.measure.fidelity import Allowed, Budget
from support.replies import OFFSETS, SCALES, compared

LOGITS = np.array([9, 8.99, 7, 6, 5, 4, 3, 2, 1.995, *[0] * 991])
BUDGET = Budget()
ROUNDING = 0.05


def code_of(rule, *requests):
    fault = rule.judge(requests).fault
    return fault and fault.code


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({}, None),
        ({0: 8.993, 1: 8.998}, None),  # a near-tie falls the other way
        ({7: 1.996, 8: 2.001}, None),  # and so does the last place
        ({2: 9.5}, Code.WRONG_TOKEN),
        ({9: 9.5}, Code.WRONG_TOKEN),
        ({3: 6.03}, Code.LOGIT_DRIFT),
        ({1: 9.5}, Code.LOGIT_DRIFT),  # an accepted token, for the wrong reason
        ({4: -5}, Code.LOGIT_DRIFT),  # a golden token drops out of the list
        ({9: 6.5}, Code.LOGIT_DRIFT),  # a stranger enters it
        ({999: -np.inf}, Code.LOGIT_DRIFT),  # one rare token is dropped
    ],
)
def test_what_one_reply_among_exact_ones_may_get_wrong(changes, fault):
    exact = [LOGITS] * 64
    changed = LOGITS.copy()
    changed[list(changes)] = list(changes.values())
    assert code_of(BUDGET, compared(exact, exact, [*exact[1:], changed])) is fault


def test_a_shorter_vector_is_invalid():
    with pytest.raises(RunError, match="other than usable logits") as raised:
        compared([LOGITS], [LOGITS], [LOGITS[:512]])
    assert "512 logits, and the baseline has 1,000" in raised.value.detail


def sides(error, steps=512, rounding=ROUNDING, seed=0):
    """The reference, the baseline and the candidate, with independent errors."""
    random = np.random.default_rng(seed)
    reference = random.normal(scale=3, size=(steps, 600))
    noise = random.normal(size=(2, *reference.shape))
    return reference, reference + rounding * noise[0], reference + error * noise[1]


@pytest.mark.parametrize(
    ("error", "rounding", "code"),
    [
        (ROUNDING, ROUNDING, None),
        (1.04 * ROUNDING, ROUNDING, None),
        (0.1 * ROUNDING, ROUNDING, None),
        (1.15 * ROUNDING, ROUNDING, Code.LOGIT_DRIFT),
        (2e-4, 1e-6, None),  # two hundred times the baseline's, but under the floor
        (2e-3, 1e-6, Code.LOGIT_DRIFT),
        (3, 3, Code.BASELINE_FAILED),  # a broken baseline buys no budget
    ],
)
def test_the_budget_is_relative_to_the_baselines_own_error(error, rounding, code):
    assert code_of(BUDGET, compared(*sides(error, rounding=rounding))) is code


def test_an_equally_accurate_port_is_not_refused_by_luck_on_a_short_case():
    draws = (compared(*sides(ROUNDING, steps=16, seed=seed)) for seed in range(300))
    assert [code_of(BUDGET, request) for request in draws] == [None] * 300


def test_repeating_a_case_narrows_nothing():
    request = compared(*sides(ROUNDING, steps=32))
    once, often = (BUDGET.judge([request] * n).allowed_error for n in (1, 50))
    assert often == pytest.approx(once)


def test_a_candidate_cannot_widen_its_own_allowance_by_being_erratic():
    reference, baseline, candidate = sides(ROUNDING)
    erratic = np.where(np.arange(512)[:, None] % 4, reference, 2.4 * candidate - 1.4 * reference)
    steady, verdict = (
        BUDGET.judge([compared(reference, baseline, c)]) for c in (candidate, erratic)
    )
    assert verdict.allowed_error == steady.allowed_error
    assert verdict.fault.code is Code.LOGIT_DRIFT


def test_log_probabilities_are_as_good_as_logits():
    reference, baseline, candidate = sides(ROUNDING)
    candidate -= np.log(np.exp(candidate).sum(axis=1, keepdims=True))
    assert code_of(BUDGET, compared(reference, baseline, candidate)) is None


def test_a_coarse_tail_under_an_exact_top_is_refused():
    reference, baseline, coarse = sides(2 * ROUNDING)
    candidate = np.where(reference > 4, reference, coarse)
    assert (
        "whole vocabulary" in BUDGET.judge([compared(reference, baseline, candidate)]).fault.reason
    )


@pytest.mark.parametrize("rounding", [ROUNDING, 1e-6])
@pytest.mark.parametrize(
    ("mixture", "flips", "size", "refused"),
    [(False, 1, 4.6, True), (True, 1, 4.6, False), (True, 12, 4.6, True), (True, 1, 12, True)],
)
def test_only_a_mixture_may_have_a_rare_flipped_expert(rounding, mixture, flips, size, refused):
    reference, baseline, candidate = sides(rounding, rounding=rounding)
    for step in range(100, 100 + flips):
        candidate[step, reference[step].argmax()] += size
    rule = Budget(mixture=mixture)
    assert bool(code_of(rule, compared(reference, baseline, candidate))) == refused


@pytest.mark.parametrize("rounding", [ROUNDING, 1e-6])
def test_a_flipped_expert_does_not_excuse_a_best_token_that_the_model_ranks_low(rounding):
    reference, baseline, candidate = sides(rounding, rounding=rounding)
    rule = Budget(mixture=True)
    for rank, refused in ((10, False), (599, True)):
        moved = candidate.copy()
        moved[100, np.argsort(-reference[100])[rank]] = reference[100].max() + 0.3
        assert bool(code_of(rule, compared(reference, baseline, moved))) == refused


@given(SCALES, OFFSETS, st.sampled_from([1e-6, ROUNDING]), st.booleans())
@example(0, 2.0**80, 1e-6, False)
def test_a_reply_that_says_nothing_about_the_logits_never_passes(scale, offset, rounding, mixture):
    reference, baseline, _ = sides(0, steps=8, rounding=rounding)
    unrelated = offset + scale * np.random.default_rng(1).normal(size=reference.shape)
    request = compared(reference, baseline, unrelated)
    assert request.candidate["top"].min() > 0.1  # by the top tokens alone, without the sketch
    assert code_of(Budget(mixture=mixture), request)


def test_one_bad_request_is_not_diluted_by_many_good_ones():
    good = compared(*sides(0.5 * ROUNDING), name="good")
    bad = compared(*sides(7 * ROUNDING, steps=4, seed=3), name="bad")
    assert code_of(BUDGET, good) is None
    assert "this request" in BUDGET.judge([good, bad]).fault.reason


def test_coarse_first_tokens_are_not_diluted_by_the_decode_steps():
    decoded = compared(*sides(0.5 * ROUNDING), name="long")
    for error, refused in ((ROUNDING, False), (3.5 * ROUNDING, True)):
        firsts = [compared(*sides(error, steps=1, seed=n), name=f"p{n}") for n in range(24)]
        assert bool(code_of(BUDGET, decoded, *firsts)) == refused


def test_allowed_arithmetic_replaces_the_baselines_rounding_and_extras_add_to_it():
    sixteen, cache = Allowed(ROUNDING, ROUNDING), Allowed(0.04, 0.04)
    for rounding in (1e-6, ROUNDING):
        plain, cached = (compared(*sides(e, rounding=rounding)) for e in (ROUNDING, 0.064))
        rule = Budget(arithmetic=sixteen)
        assert (code_of(rule, plain), code_of(rule, cached)) == (None, Code.LOGIT_DRIFT)
        assert code_of(Budget(arithmetic=sixteen, extras=[cache]), cached) is None
