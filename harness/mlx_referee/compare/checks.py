"""Decides whether HEAD is still BASE's model: by its logits, its tokens and its own sampler."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mlx_referee.compare.plan import TEMPERATURE
from mlx_referee.errors import RunError
from mlx_referee.formats.comparison import MAX_DETAIL, OVERALL, SAMPLER, Check
from mlx_referee.formats.text import neutralise
from mlx_referee.formats.types import MAX_AMOUNT
from mlx_referee.measure.engine import Bench
from mlx_referee.measure.fidelity import Budget, is_mixture
from mlx_referee.measure.replay import PART_ROOM, Judged, Pair, check_replay, explain, judge
from mlx_referee.measure.runtime import LoadedRuntime
from mlx_referee.stats import significant

BUDGET, FLOOR = 1.05, 0.001
"""As in a contest: HEAD's mean error may be this many times BASE's own, or else this small."""
TEMPERATURES, CALLS, DRAWS = (TEMPERATURE, 1.4), 200, 200
CHI_SQUARED_LIMIT = 80
"""With 16 tokens, a sound sampler is over this less than once in ten billion tries."""
_LOGITS = np.arange(5, 5 + 7 * 16, 7) % 16 / 5


def check_fidelity(bench: Bench, pairs: Sequence[Pair]) -> list[Check]:
    """Check each scenario, and then the whole. Raises RunError if BASE fails its own replay."""
    rule = Budget("", BUDGET, FLOOR, is_mixture(bench))
    whole, failure = check_replay(bench, rule, pairs, hidden=False)
    roomy, checks = replace(rule, budget=PART_ROOM * BUDGET, floor=PART_ROOM * FLOOR), []
    for name in sorted({pair["baseline"].written.scenario for pair in pairs}):
        part = [pair for pair in pairs if pair["baseline"].written.scenario == name]
        fault = (judged := judge(roomy, part)).verdict.fault
        checks.append(
            _check(name, judged, explain(bench, part, "candidate", fault) if fault else None)
        )
    return [*checks, _check(OVERALL, whole, failure)]


def _check(name: str, judged: Judged, failure: RunError | None) -> Check:
    verdict = judged.verdict
    return Check(
        name=name,
        outcome="failed" if verdict.fault else "passed",
        tokens=len(judged.gaps),
        error=significant(min(verdict.error, MAX_AMOUNT), 3),
        base_error=significant(verdict.baseline_error, 3),
        allowed_error=significant(verdict.allowed_error, 3),
        reason=neutralise(failure.detail if failure else "", MAX_DETAIL),
    )


def check_sampler(runtime: LoadedRuntime) -> Check:
    """Let the engine's sampler draw freely. Under a request's noise it has only one choice."""
    if fault := _sampler_fault(runtime):
        return Check(name=SAMPLER, outcome="failed", reason=fault)
    return Check(name=SAMPLER, outcome="passed", tokens=DRAWS * (1 + CALLS * len(TEMPERATURES)))


def _sampler_fault(runtime: LoadedRuntime) -> str:
    logprobs = np.log(_softmax(_LOGITS)).tolist()

    def counts(temperature: float, calls: int) -> dict[int, int]:
        order = {"logprobs": logprobs, "temperature": temperature, "calls": calls, "count": DRAWS}
        return runtime.ask("sample", dict[int, int], **order)

    if counts(0, 1) != {int(_LOGITS.argmax()): DRAWS}:
        return "At temperature 0, the sampler does not always take the likeliest token."
    for temperature in TEMPERATURES:
        expected, drawn = (
            CALLS * DRAWS * _softmax(_LOGITS / temperature),
            counts(temperature, CALLS),
        )
        found = np.array([drawn.get(token, 0) for token in range(len(_LOGITS))])
        if (misses := np.square(found - expected) / expected).sum() > CHI_SQUARED_LIMIT:
            worst = int(misses.argmax())
            return (
                f"At temperature {temperature}, the sampler does not draw tokens as often as their"
                f" probabilities say. One came {found[worst]:,} times in {CALLS * DRAWS:,}, where"
                f" about {expected[worst]:,.0f} are right."
            )
    return ""


def _softmax(logits: np.ndarray) -> np.ndarray:
    return np.asarray(np.exp(logits) / np.exp(logits).sum())
