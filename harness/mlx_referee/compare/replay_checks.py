"""Decides whether HEAD is still BASE's model: by its logits, its tokens and its own sampler."""

from collections.abc import Sequence

import numpy as np

from mlx_referee.compare.plan import TEMPERATURE
from mlx_referee.formats.comparison import MAX_DETAIL, OVERALL, SAMPLER, Check
from mlx_referee.formats.text import neutralise
from mlx_referee.formats.types import MAX_AMOUNT
from mlx_referee.measure.accuracy import RequestErrors
from mlx_referee.measure.drivers.shared_noise.driver import SharedNoise
from mlx_referee.measure.drivers.shared_noise.judging import by_scenario
from mlx_referee.measure.fidelity import Budget, Judgement, is_mixture
from mlx_referee.measure.runtime import LoadedRuntime
from mlx_referee.stats import significant

TEMPERATURES = (TEMPERATURE, 1.4)
CALLS = 200
DRAWS = 200
"""At each temperature, the sampler is called so many times, for so many tokens."""
CHI_SQUARED_LIMIT = 80
"""With 16 tokens, a sound sampler is over this less than once in ten billion tries."""
_LOGITS = np.arange(5, 5 + 7 * 16, 7) % 16 / 5


def check_fidelity(driver: SharedNoise, requests: Sequence[RequestErrors]) -> list[Check]:
    """Check each scenario, and then the whole. Raises RunError if BASE fails its own replay."""
    rule = Budget(mixture=is_mixture(driver.bench))
    whole = driver.judge(rule, requests, hidden=False)
    checks = [
        _check(name, driver.judge_candidate(rule.for_a_part(), part, hidden=False))
        for name, part in by_scenario(requests).items()
    ]
    return [*checks, _check(OVERALL, whole)]


def _check(name: str, judgement: Judgement) -> Check:
    verdict = judgement.verdict
    failure = judgement.failure
    assert judgement.sampling is not None
    return Check(
        name=name,
        outcome="failed" if failure else "passed",
        tokens=judgement.sampling.tokens,
        error=significant(min(verdict.error, MAX_AMOUNT), 3),
        base_error=significant(verdict.baseline_error, 3),
        allowed_error=significant(verdict.allowed_error, 3),
        reason=neutralise(failure.detail, MAX_DETAIL) if failure else "",
    )


def check_sampler(runtime: LoadedRuntime) -> Check:
    """Let the engine's sampler draw freely. Under a request's noise it has only one choice."""
    if fault := _sampler_fault(runtime):
        return Check(name=SAMPLER, outcome="failed", reason=fault)
    return Check(name=SAMPLER, outcome="passed", tokens=DRAWS * (1 + CALLS * len(TEMPERATURES)))


def _sampler_fault(runtime: LoadedRuntime) -> str:
    logprobs = np.log(_softmax(_LOGITS)).tolist()

    def draw(temperature: float, calls: int) -> dict[int, int]:
        return runtime.ask(
            "sample",
            dict[int, int],
            logprobs=logprobs,
            temperature=temperature,
            calls=calls,
            count=DRAWS,
        )

    if draw(temperature=0, calls=1) != {int(_LOGITS.argmax()): DRAWS}:
        return "At temperature 0, the sampler does not always take the likeliest token."
    for temperature in TEMPERATURES:
        expected = CALLS * DRAWS * _softmax(_LOGITS / temperature)
        counts = draw(temperature, CALLS)
        found = np.array([counts.get(token, 0) for token in range(len(_LOGITS))])
        misses = np.square(found - expected) / expected
        if misses.sum() > CHI_SQUARED_LIMIT:
            worst = int(misses.argmax())
            return (
                f"At temperature {temperature}, the sampler does not draw tokens as often as their"
                f" probabilities say. One came {found[worst]:,} times in {CALLS * DRAWS:,}, where"
                f" about {expected[worst]:,.0f} are right."
            )
    return ""


def _softmax(logits: np.ndarray) -> np.ndarray:
    return np.asarray(np.exp(logits) / np.exp(logits).sum())
