import numpy as np
import pytest

from mlx_referee.measure.drivers.completions.likelihood import TextReading, temperatures_for
from mlx_referee.worker.likelihood import logprobs_of

VOCABULARY = 400


def fault(random, asked, choose, tokens=60):
    rows = []
    for logits in random.normal(0, 3, (tokens, VOCABULARY)).astype(np.float32):
        rows.append(logprobs_of(choose(logits), logits, temperatures_for(asked)))
    return TextReading.of(np.array(rows), VOCABULARY, greedy=asked == 0).fault


def sampler(random, temperature, rounding=0.0):
    def choose(logits):
        noisy = logits + random.normal(0, rounding, VOCABULARY)
        return int(np.argmax(noisy + temperature * random.gumbel(size=VOCABULARY)))

    return choose


@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize(("tokens", "runs"), [(4, 200), (1500, 2)])
def test_honest_text_passes_even_with_coarse_rounding(temperature, tokens, runs):
    random = np.random.default_rng(28)
    choose = sampler(random, temperature, rounding=0.25)
    assert not any(fault(random, temperature, choose, tokens) for _ in range(runs))


@pytest.mark.parametrize(
    ("asked", "used", "words"),
    [(0.8, 0, "best token"), (0.8, 1.6, "higher"), (0.8, 50, "higher"), (0, 0.8, "higher")],
)
def test_text_at_another_temperature_fails(asked, used, words):
    random = np.random.default_rng(28)
    assert words in fault(random, asked, sampler(random, used))


def test_a_few_stray_tokens_fail():
    random = np.random.default_rng(28)
    honest = sampler(random, 0.8)
    places = iter(range(60))
    assert "at random" in fault(
        random, 0.8, lambda logits: int(logits.argmin()) if next(places) < 2 else honest(logits)
    )
