"""Holds the text that was timed to the reference's replay of it."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from mlx_referee.formats.comparison import MAX_DETAIL, OVERALL, Check
from mlx_referee.formats.text import neutralise
from mlx_referee.formats.types import MAX_AMOUNT
from mlx_referee.measure.accuracy import RequestErrors
from mlx_referee.measure.drivers.shared_noise.driver import SharedNoise
from mlx_referee.measure.drivers.shared_noise.judging import by_scenario
from mlx_referee.measure.fidelity import Budget, Judgement, is_mixture
from mlx_referee.stats import significant


def check_fidelity(
    driver: SharedNoise, requests: Sequence[RequestErrors], scenarios: Collection[str]
) -> list[Check]:
    """Check these scenarios, and then their whole. Raises RunError if BASE fails its own replay."""
    rule = Budget(mixture=is_mixture(driver.bench))
    parts = {name: part for name, part in by_scenario(requests).items() if name in scenarios}
    whole = driver.judge(rule, [each for part in parts.values() for each in part], hidden=False)
    checks = [
        _check(name, driver.judge_candidate(rule.for_a_part(), part, hidden=False))
        for name, part in parts.items()
    ]
    return [*checks, _check(OVERALL, whole)]


def _check(name: str, judgement: Judgement) -> Check:
    verdict = judgement.verdict
    failure = judgement.failure
    assert judgement.sampling is not None
    check = Check(
        name=name,
        outcome="failed" if failure else "passed",
        tokens=judgement.sampling.tokens,
        reason=neutralise(failure.detail, MAX_DETAIL) if failure else "",
    )
    if failure and verdict.error <= verdict.allowed_error:
        return check  # another limit than the mean's was broken, and the reason has its figures
    return replace(
        check,
        error=significant(min(verdict.error, MAX_AMOUNT), 3),
        base_error=significant(verdict.baseline_error, 3),
        allowed_error=significant(verdict.allowed_error, 3),
    )
