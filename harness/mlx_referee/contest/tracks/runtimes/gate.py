"""The public gate: both sides do tasks on the public data, with no clock, and are compared."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.runtimes.records import storable_error, with_judgement
from mlx_referee.contest.tracks.runtimes.rules import budget_rule, takes_gate_together
from mlx_referee.contest.tracks.runtimes.work import GateTasks, TrackWork
from mlx_referee.errors import Exit, RunError
from mlx_referee.formats.questions import CalibratedQuestion
from mlx_referee.formats.records import BenchmarkRecord, PublicGate
from mlx_referee.formats.types import Mode
from mlx_referee.measure.accuracy import RequestErrors
from mlx_referee.measure.driver import Task, TaskResult
from mlx_referee.measure.engine import Contenders, Engine
from mlx_referee.measure.fidelity import Judgement
from mlx_referee.measure.untimed import (
    UntimedPair,
    results_to_compare,
    run_both_untimed,
    untimed_work,
)

_STOPPED = PublicGate(passed=False, case_count=0, checked_steps=0, max_logit_error=0, tolerance=0)


@dataclass(frozen=True, kw_only=True)
class GateResult:
    """All but the first two fields are empty if the candidate did not get through the tasks."""

    record: BenchmarkRecord
    """What the benchmark has to show once the gate has run."""
    failure: RunError | None
    logit_limit: float = 0.0
    errors: Sequence[RequestErrors] = ()
    baseline: Sequence[TaskResult] = ()
    candidate: Sequence[TaskResult] = ()
    first_question: int = 0
    """Where among those results the answers to any questions begin."""


def run_public_gate(
    context: RunContext,
    work: TrackWork,
    candidate: Engine,
    mode: Mode,
    *,
    questions: Sequence[CalibratedQuestion] = (),
) -> GateResult:
    """Check the candidate. Raises RunError only for trouble that is not the candidate's."""
    driver = work.public_driver
    tasks = work.gate_tasks(mode, questions)
    pair = _run_both(context, work, Contenders(context.baseline, candidate), tasks, mode=mode)
    baseline = pair.baseline.results
    collector = driver.collector()
    try:
        given = results_to_compare(pair, required=len(tasks.cases) + len(tasks.questions))
        collector.add(tasks.noise_seed, baseline, given)
    except RunError as error:
        if error.exit is not Exit.FAILED:
            raise
        return GateResult(record=BenchmarkRecord(public_gate=_STOPPED), failure=error)

    skipped = tasks.plan.tasks[len(baseline) :]
    if skipped and pair.baseline.failure is not None:
        _warn_of_skipped_lengths(context, skipped, pair.baseline.failure)
    errors = collector.errors()
    judgement = driver.judge(budget_rule(context), errors, hidden=False)
    verdict = judgement.verdict
    cases = [each for each in errors if each.has_reference.any()]
    right = _right_steps(cases, judgement)
    whole = [count == case.has_reference.sum() for count, case in zip(right, cases, strict=True)]
    gate = PublicGate(
        passed=judgement.failure is None,
        case_count=int(sum(whole)),
        checked_steps=sum(right),
        max_logit_error=storable_error(verdict.largest_error, 2),
        tolerance=verdict.logit_limit,
        lengths_checked=len(tasks.lengths) - len(skipped),
        lengths_skipped=len(skipped),
    )
    return GateResult(
        record=with_judgement(BenchmarkRecord(public_gate=gate), judgement),
        failure=judgement.failure,
        logit_limit=verdict.logit_limit,
        errors=errors,
        baseline=baseline,
        candidate=given,
        first_question=len(tasks.cases),
    )


def _run_both(
    context: RunContext, work: TrackWork, engines: Contenders, tasks: GateTasks, *, mode: Mode
) -> UntimedPair[Any]:
    bench = replace(context, shows_output=mode != "official")
    together = takes_gate_together(context, mode)
    if together:
        bench = bench.for_two_at_once(context.machine.cores)
    context.progress.stage(tasks.title, untimed_work(tasks.plan) * (1 if together else 2))
    return run_both_untimed(bench, work.public_driver, engines, tasks.plan, together=together)


def _warn_of_skipped_lengths(context: RunContext, skipped: Sequence[Task], cause: RunError) -> None:
    context.progress.warn(
        f"The baseline could not do a prompt of {skipped[0].prompt_length:,} tokens"
        f" ({cause.detail.partition(':')[0]}), so {len(skipped)} of the lengths were skipped. The"
        " organiser should check [limits] and workload.question_tokens."
    )


def _right_steps(cases: Sequence[RequestErrors], judgement: Judgement) -> list[int]:
    """Count each case's steps that the reference has, and that come before the faulty reply."""
    fault = judgement.verdict.fault
    if fault and judgement.sampling:  # sampled tokens are judged together, so none is known right
        return [0] * len(cases)
    replies_left = fault.reply if fault else None
    counts = []
    for case in cases:
        counts.append(int(case.has_reference[:replies_left].sum()))
        if replies_left is not None:
            replies_left = max(replies_left - len(case.has_reference), 0)
    return counts
