from concurrent.futures import ThreadPoolExecutor
from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from scipy.stats import chisquare

from mlx_referee import Request, Token, verify
from mlx_referee.measure.drivers.shared_noise.gaps import gap_limits
from mlx_referee.sampling import NOISE_OFFSETS, noise_table

SIZE = 24
STOP = 3
TABLE = noise_table("seed", SIZE)
random = np.random.default_rng(0)
TARGET = 1.5 * random.normal(size=(SIZE, SIZE)).astype(np.float32)
"""A bigram model: row n has the logits after token n."""
DRAFTER = TARGET + random.normal(size=(SIZE, SIZE)).astype(np.float32)


def request_for(count, temperature, seed=0):
    offsets = np.random.default_rng(seed).choice(NOISE_OFFSETS, count, replace=False).tolist()
    return Request(
        tokens=[0],
        max_tokens=count,
        temperature=temperature,
        _table=TABLE,
        _offsets=offsets,
        _stop_tokens=[STOP],
    )


def written(request, depth):
    text = [0]
    while (position := len(text) - 1) < request.max_tokens:
        draft = []
        while len(draft) < min(depth, request.max_tokens - position):
            logits = DRAFTER[(draft or text)[-1]]
            draft.append(verify([request], 0, position + len(draft), logits)[0].id)
        tokens = verify([request], 0, position, logits=TARGET[text[-1:] + draft], draft=draft)
        text += [token.id for token in tokens]
    return text


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_a_draft_never_changes_the_text(temperature):
    request = request_for(300, temperature)
    assert written(request, 4) == written(request, 1) == written(request, 0)
    assert len(written(request, 4)) == 301
    assert STOP not in written(request, 0)


def test_speculated_tokens_follow_the_models_distribution():
    text = np.array(written(request_for(12_000, 0.8), depth=1))

    def chance_of_a_worse_fit(temperature):
        shares = np.exp(TARGET.astype(float) / temperature) * (np.arange(SIZE) != STOP)
        expected = (shares / shares.sum(axis=1, keepdims=True)) * np.bincount(
            text[:-1], minlength=SIZE
        )[:, None]
        seen = np.zeros_like(expected)
        np.add.at(seen, (text[:-1], text[1:]), 1)
        common = expected >= 5
        pooled = ([*each[common], each[~common].sum()] for each in (seen, expected))
        return chisquare(*pooled, ddof=SIZE - 2).pvalue

    assert chance_of_a_worse_fit(0.8) > 0.01
    assert chance_of_a_worse_fit(0.9) < 1e-4


def test_the_noise_is_a_float32_vector_that_a_runtime_may_change():
    request = request_for(2, 1)
    noise = request.noise(0)
    assert (noise.dtype, noise.shape, noise[STOP]) == (np.float32, (SIZE,), -np.inf)
    noise[:] = 0
    assert request.noise(0).any()
    assert (request.noise(1) != request.noise(0)).sum() == SIZE - 1


@pytest.mark.parametrize("kind", [mx.float32, mx.float16, mx.bfloat16])
def test_a_token_takes_its_top_from_any_type_of_logits(kind):
    logits = mx.array(np.array([np.arange(2000) % 251] * 2)).astype(kind)[0]
    token = Token.from_logits(0, 5, logits)
    assert list(token.top_ids) == [250 + 251 * n for n in range(7)] + [249]
    assert list(token.top_logits) == [250] * 7 + [249]


@pytest.mark.parametrize("temperature", [0, 0.3, 1.7])
def test_the_scaled_noise_is_the_noise_times_the_temperature(temperature):
    request = request_for(2, temperature)
    scaled = request.scaled_noise(1)
    assert scaled.dtype == np.float32
    assert scaled.tolist() == (request.noise(1) * (temperature or 1)).tolist()
    assert request.scaled_noise(0, out=scaled) is scaled
    assert scaled.tolist() == request.scaled_noise(0).tolist()


@pytest.mark.parametrize("kind", [mx.float16, mx.bfloat16])
@pytest.mark.parametrize("above_zero", [0, 1, 7, 8, 9, 1500])
@pytest.mark.parametrize("stride", [1, 2])
def test_16_bit_logits_have_the_top_that_they_have_in_float32(kind, above_zero, stride):
    draws = np.random.default_rng(above_zero)
    values = -0.25 * draws.integers(1, 900, size=3000)  # so that some of the best tie
    values[draws.choice(len(values), 100)] = -np.inf
    values[stride * draws.choice(1500, above_zero, replace=False)] *= -1
    logits = mx.array(values).astype(kind)[::stride]
    wide = np.array(logits.astype(mx.float32))
    assert Token.from_logits(0, 5, logits) == Token.from_logits(0, 5, wide)
    assert np.array_equal(logits.astype(mx.float32), wide)


@pytest.mark.parametrize("best", [[], [0], [0] * 9, [3], [0, 3], [0] * 9 + [3, 2]])
def test_the_top_is_right_after_log_probabilities_of_the_same_size(best):
    logprobs = -1.0 - np.arange(100)
    values = np.concatenate([logprobs[len(best) :], best]).astype(np.float32)
    for _ in range(2):
        Token.from_logits(0, 5, mx.array(logprobs).astype(mx.bfloat16))
        token = Token.from_logits(0, 5, mx.array(values).astype(mx.bfloat16))
        assert token == Token.from_logits(0, 5, values)


def test_threads_can_make_tokens_at_the_same_time():
    rows = [mx.random.normal([50_000], key=mx.random.key(n)).astype(mx.bfloat16) for n in range(4)]
    right = [Token.from_logits(0, 5, row) for row in rows]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(partial(Token.from_logits, 0, 5), rows * 100)) == right * 100


@pytest.mark.parametrize("tokens", [30, 300, 2400])
def test_honest_rounding_is_almost_never_over_the_gap_limits_and_leniency_is(tokens):
    random = np.random.default_rng(tokens)
    refused = {0: 0, 0.5: 0}

    def side(lenience):
        margins = random.exponential(1.3, tokens)
        scale = 0.04 * random.lognormal(0, 0.4, tokens)
        errors = scale * np.sqrt(random.chisquare(7, tokens) / 8)
        moved = random.normal(0, scale * np.sqrt(2)) + lenience * (random.random(tokens) < 0.3)
        return margins, errors, margins * (moved > margins)

    for _ in range(200):
        _, errors, gaps = side(0)
        for lenience in refused:
            margins, _, given = side(lenience)
            limits = gap_limits(margins, errors, gaps, np.sqrt(np.mean(errors**2)), 1.05)
            refused[lenience] += not limits.allows(limits.tally(given))
    assert refused[0] == 0
    assert refused[0.5] >= (195 if tokens >= 300 else 1)
