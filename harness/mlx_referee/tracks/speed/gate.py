"""The public gate: the public golden as one batch, in a worker of its own."""

from collections.abc import Sequence
from dataclasses import dataclass

from mlx_referee.errors import Code, Exit, RunError
from mlx_referee.formats.golden import Case
from mlx_referee.formats.records import PublicGate
from mlx_referee.stats import significant
from mlx_referee.tracks.runtime import LOAD_WORK, PREFILL_TOKEN_WORK, load_runtime
from mlx_referee.tracks.speed.cases import shortened
from mlx_referee.tracks.speed.diagnosis import Mismatch, diagnose
from mlx_referee.tracks.speed.fidelity import compare
from mlx_referee.tracks.track import Arena, Contender, blaming


@dataclass
class _Tally:
    cases: int = 0
    steps: int = 0
    max_error: float = 0.0


def run_public_gate(
    arena: Arena, candidate: Contender, cases: Sequence[Case], tolerance: float
) -> tuple[PublicGate, RunError | None]:
    tally, failure = _Tally(), None
    try:
        _check(arena, candidate, cases, tolerance, tally, "Checking against the public golden")
    except RunError as error:
        if error.exit is not Exit.FAILED:
            raise
        failure = error
        _clear_the_baseline(arena, cases, tolerance, tally, error.code)
    error_seen = significant(min(tally.max_error, 1e18), 2)
    return PublicGate(
        passed=failure is None,
        case_count=tally.cases,
        checked_steps=tally.steps,
        max_logit_error=error_seen,
        tolerance=tolerance,
    ), failure


def _clear_the_baseline(
    arena: Arena, cases: Sequence[Case], tolerance: float, got: _Tally, code: Code
) -> None:
    """Blame the candidate only for what the baseline can do here. Otherwise this raises."""
    number = min(got.cases, len(cases) - 1)
    reached = got.steps - sum(len(case.steps) for case in cases[:number])
    whole = code in (Code.TIMEOUT, Code.MEMORY_LIMIT)
    case = cases[number] if whole else shortened(cases[number], reached + 1)
    with blaming(arena.baseline):
        _check(arena, arena.baseline, [case], tolerance, _Tally(), "Checking the baseline too")


def _check(
    arena: Arena,
    contender: Contender,
    cases: Sequence[Case],
    tolerance: float,
    tally: _Tally,
    title: str,
) -> None:
    prefills = sum(len(case.prompt_tokens) for case in cases) * PREFILL_TOKEN_WORK
    arena.progress.stage(title, LOAD_WORK + prefills + sum(len(case.steps) for case in cases))
    steps = [(case, index) for case in cases for index in range(len(case.steps))]
    with load_runtime(arena, contender) as runtime:
        for (case, index), answer in zip(steps, runtime.batch(cases), strict=True):
            comparison = compare(case.steps[index], answer, tolerance)
            tally.max_error = max(tally.max_error, comparison.error)
            if comparison.fault:
                mismatch = Mismatch(comparison.fault, case, index, answer, comparison, tolerance)
                break
            tally.steps += 1
            tally.cases += index == len(case.steps) - 1
            arena.progress.advance(1 + (index == 0) * len(case.prompt_tokens) * PREFILL_TOKEN_WORK)
        else:
            return
    raise diagnose(arena, mismatch)
