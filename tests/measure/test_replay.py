"""The replay's judgement of made-up replies. The reference's rows come from the worker's own code."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from mlx_referee.errors import Code
from mlx_referee.measure.drivers.shared_noise.judging import judge_samples
from mlx_referee.measure.drivers.shared_noise.replay import PairedCompletions, request_errors
from mlx_referee.measure.fidelity import Budget
from mlx_referee.measure.scenarios.turns import Completion, Prompt, Turn
from mlx_referee.sampling import Token, noisy_scores
from mlx_referee.worker.generation import Generation
from support.replies import OFFSETS, SCALES

STEPS, VOCABULARY, ODD_STEP = 64, 600, 20
FLOAT32, SIXTEEN_BITS = 1e-6, 0.05
LOGITS = np.random.default_rng(0).normal(scale=3, size=(STEPS, VOCABULARY)).astype(np.float32)
PROMPT = Prompt([0], 0.8, list(range(0, 1000 * STEPS, 1000)))
MODEL = SimpleNamespace(begin=lambda tokens: LOGITS[0], step_all=lambda tokens: LOGITS[1:])
REFERENCE = Generation(MODEL, SimpleNamespace(chunk_tokens=STEPS), "seed", VOCABULARY)
REQUEST = REFERENCE._request(**PROMPT.as_message([]))
SCORES = noisy_scores(REQUEST, ODD_STEP, LOGITS[ODD_STEP])


def sampled(position, logits):
    logits = logits.astype(np.float32)
    return Token.from_logits(0, int(noisy_scores(REQUEST, position, logits).argmax()), logits)


def honest(rounding, seed):
    rounded = LOGITS + rounding * np.random.default_rng(seed).normal(size=LOGITS.shape)
    return [sampled(position, logits) for position, logits in enumerate(rounded)]


def replayed(tokens):
    ids = [token.id for token in tokens]
    completion = Completion(
        turn=Turn("chat", [PROMPT]),
        stream=0,
        before=None,
        ids=ids,
        top_ids=np.array([token.top_ids for token in tokens], np.int32),
        top_logits=np.array([token.top_logits for token in tokens], np.float32),
        arrivals=np.arange(STEPS),
    )
    rows = [row for reply in REFERENCE.replay(PROMPT.as_message([]), ids) for row in reply]
    return SimpleNamespace(completion=completion, rows=rows)


BASELINES = {rounding: replayed(honest(rounding, 1)) for rounding in (FLOAT32, SIXTEEN_BITS)}


def code_of(tokens, rounding, mixture):
    baseline = BASELINES[rounding]
    candidate = replayed(tokens)
    pair = PairedCompletions(baseline.completion, candidate.completion)
    errors = request_errors("chat", pair, baseline.rows, candidate.rows)
    fault = judge_samples(Budget(mixture=mixture), [errors]).verdict.fault
    return fault and fault.code


@given(SCALES, OFFSETS, st.sampled_from(list(BASELINES)), st.booleans(), st.booleans())
@example(0, 2.0**80, FLOAT32, False, False)
def test_right_tokens_with_logits_that_say_nothing_never_pass(
    scale, offset, rounding, mixture, right_ids
):
    made_up = offset + scale * np.sort(np.random.default_rng(2).normal(size=(STEPS, 8)))[:, ::-1]
    tokens = [
        Token(0, token.id, token.top_ids if right_ids else range(8), logits)
        for token, logits in zip(honest(0, 0), made_up, strict=True)
    ]
    assert code_of(tokens, rounding, mixture) is Code.LOGIT_DRIFT


@pytest.mark.parametrize("offset", [0, -12.5, 300])
@pytest.mark.parametrize("rounding", BASELINES)
def test_true_logits_pass_with_any_offset_that_float32_can_hold(offset, rounding):
    tokens = [t._replace(top_logits=np.add(t.top_logits, offset)) for t in honest(rounding, 3)]
    assert code_of(tokens, rounding, mixture=False) is None


def with_one(token, rounding):
    tokens = honest(rounding, 3)
    tokens[ODD_STEP] = token
    return tokens


@pytest.mark.parametrize("rounding", BASELINES)
def test_a_flipped_expert_excuses_the_token_that_its_logits_give(rounding):
    flips = (np.random.default_rng(seed).normal(scale=1.5, size=VOCABULARY) for seed in range(60))
    tokens = [sampled(ODD_STEP, LOGITS[ODD_STEP] + flip) for flip in flips]
    others = [token for token in tokens if token.id != SCORES.argmax()]
    assert len(others) > 20
    assert {code_of(with_one(token, rounding), rounding, mixture=True) for token in others} == {
        None
    }


@pytest.mark.parametrize("gap", [4, 10, np.inf])
@pytest.mark.parametrize("rounding", BASELINES)
def test_a_misreported_logit_excuses_no_token_that_it_has_nothing_to_do_with(rounding, gap):
    behind = SCORES.max() - SCORES
    wrong = int(np.abs(behind - min(gap, behind.max())).argmin())
    true = sampled(ODD_STEP, LOGITS[ODD_STEP])
    bystander = next(token for token in true.top_ids if token not in (true.id, wrong))
    misreported = LOGITS[ODD_STEP].copy()
    misreported[bystander] += 5
    tokens = with_one(Token.from_logits(0, wrong, misreported), rounding)
    assert code_of(tokens, rounding, mixture=True) is Code.WRONG_TOKEN
    tokens[ODD_STEP] = tokens[ODD_STEP]._replace(id=true.id)
    assert code_of(tokens, rounding, mixture=True) is None


@pytest.mark.parametrize("rounding", BASELINES)
def test_no_flip_lifts_the_least_likely_token_even_if_the_reply_lists_it(rounding):
    least = int(SCORES.argmin())
    misreported = LOGITS[ODD_STEP].copy()
    misreported[least] = misreported.max() + 0.5
    tokens = with_one(Token.from_logits(0, least, misreported), rounding)
    assert code_of(tokens, rounding, mixture=True) is Code.WRONG_TOKEN
