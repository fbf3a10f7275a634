"""The public gate: the public golden as one batch, in a worker of its own."""

from collections.abc import Sequence
from dataclasses import dataclass

from mlx_referee.contest.tracks.speed.cases import shortened
from mlx_referee.contest.tracks.track import RunContext
from mlx_referee.errors import Code, Exit, RunError
from mlx_referee.formats.golden import Case
from mlx_referee.formats.records import PublicGate
from mlx_referee.measure.diagnosis import diagnose
from mlx_referee.measure.engine import Engine, blaming
from mlx_referee.measure.fidelity import FidelityRule, Mismatch
from mlx_referee.measure.runtime import LOAD_WORK, PREFILL_TOKEN_WORK, load_runtime
from mlx_referee.stats import significant


@dataclass
class _Tally:
    cases: int = 0
    steps: int = 0
    max_error: float = 0.0


def run_public_gate(
    context: RunContext, candidate: Engine, cases: Sequence[Case], rule: FidelityRule
) -> tuple[PublicGate, RunError | None]:
    tally, failure = _Tally(), None
    try:
        _check(context, candidate, cases, rule, tally, "Checking against the public golden")
    except RunError as error:
        if error.exit is not Exit.FAILED:
            raise
        failure = error
        _clear_the_baseline(context, cases, rule, tally, error.code)
    error_seen = significant(min(tally.max_error, 1e18), 2)
    return PublicGate(
        passed=failure is None,
        case_count=tally.cases,
        checked_steps=tally.steps,
        max_logit_error=error_seen,
        tolerance=rule.tolerance,
    ), failure


def _clear_the_baseline(
    context: RunContext, cases: Sequence[Case], rule: FidelityRule, got: _Tally, code: Code
) -> None:
    """Blame the candidate only for what the baseline can do here. Otherwise this raises."""
    number = min(got.cases, len(cases) - 1)
    reached = got.steps - sum(len(case.steps) for case in cases[:number])
    whole = code in (Code.TIMEOUT, Code.MEMORY_LIMIT)
    case = cases[number] if whole else shortened(cases[number], reached + 1)
    with blaming(context.baseline):
        _check(context, context.baseline, [case], rule, _Tally(), "Checking the baseline too")


def _check(
    context: RunContext,
    engine: Engine,
    cases: Sequence[Case],
    rule: FidelityRule,
    tally: _Tally,
    title: str,
) -> None:
    prefills = sum(len(case.prompt_tokens) for case in cases) * PREFILL_TOKEN_WORK
    context.progress.stage(title, LOAD_WORK + prefills + sum(len(case.steps) for case in cases))
    steps = [(case, index) for case in cases for index in range(len(case.steps))]
    with load_runtime(context, engine) as runtime:
        for (case, index), answer in zip(steps, runtime.batch(cases), strict=True):
            comparison = rule.compare(case.steps[index], answer)
            tally.max_error = max(tally.max_error, comparison.error)
            if comparison.fault:
                mismatch = Mismatch(
                    comparison.fault, case, index, answer, comparison, rule.tolerance
                )
                break
            tally.steps += 1
            tally.cases += index == len(case.steps) - 1
            context.progress.advance(
                1 + (index == 0) * len(case.prompt_tokens) * PREFILL_TOKEN_WORK
            )
        else:
            return
    raise diagnose(context, mismatch)
