"""Runs a plan on fresh workers for what they answer, and not for their times."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from threading import Event
from typing import Generic

from mlx_referee.errors import Code, Exit, RunError
from mlx_referee.measure.alternation import Alternation, run_alone
from mlx_referee.measure.bench import LOAD_WORK, Bench
from mlx_referee.measure.driver import ResultT, SessionPlan, Task, TaskT, TimingDriver
from mlx_referee.measure.engine import Contenders, Engine
from mlx_referee.measure.runtime import load_runtime

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class UntimedRun(Generic[ResultT]):
    """One side's result for each task, up to the one on which it failed."""

    results: Sequence[ResultT] = ()
    failure: RunError | None = None
    failed_task: Task | None = None
    """It is None if the failure came before the first task, as in the load."""

    def whole(self) -> Sequence[ResultT]:
        if self.failure is not None:
            raise self.failure
        return self.results


@dataclass(frozen=True)
class UntimedPair(Generic[ResultT]):
    baseline: UntimedRun[ResultT]
    candidate: UntimedRun[ResultT]


def untimed_work(plan: SessionPlan[TaskT]) -> float:
    return LOAD_WORK + sum(task.work for task in plan.tasks)


def run_untimed(
    bench: Bench,
    driver: TimingDriver[TaskT, ResultT],
    engine: Engine,
    plan: SessionPlan[TaskT],
    *,
    public: bool = False,
    done: Sequence[ResultT] = (),
    stop: Event | None = None,
) -> UntimedRun[ResultT]:
    """Put the tasks to one fresh worker, just as a timed session does, but for those `done`.

    If they are `public`, the engine's later workers may be given the kernels that it compiled.
    """
    results = list(done)
    task = None
    try:
        with load_runtime(bench, engine) as runtime:
            driver.prepare(runtime, plan.noise_seed)
            run_alone(driver, runtime, plan.warm_up)
            alternation = Alternation(driver, [runtime], bench.progress)
            alternation.results[runtime] = results
            for task in plan.tasks[len(done) :]:
                if stop is not None and stop.is_set():
                    break
                alternation.run(task)
            if public:
                runtime.freeze_between_stints()
                runtime.keep_kernels()
    except RunError as error:
        if error.exit is not Exit.FAILED and error.code is not Code.BASELINE_FAILED:
            raise
        return UntimedRun(results, error, failed_task=task)
    _log.debug("The %s did %d tasks.", engine.side, len(results))
    return UntimedRun(results)


def run_both_untimed(
    bench: Bench,
    driver: TimingDriver[TaskT, ResultT],
    engines: Contenders,
    plan: SessionPlan[TaskT],
    together: bool,
) -> UntimedPair[ResultT]:
    """Put public tasks to both sides. With `together`, both run at once."""
    if not together:
        baseline = run_untimed(bench, driver, engines.baseline, plan, public=True)
        if not baseline.results:
            return UntimedPair(baseline, UntimedRun())
        possible = replace(plan, tasks=plan.tasks[: len(baseline.results)])
        candidate = run_untimed(bench, driver, engines.candidate, possible, public=True)
        return UntimedPair(baseline, candidate)

    stop = Event()
    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(
            run_untimed, bench.quiet(), driver, engines.baseline, plan, public=True, stop=stop
        )
        try:
            candidate = run_untimed(bench, driver, engines.candidate, plan, public=True)
            baseline = beside.result()
        finally:
            stop.set()
    if baseline.failure is not None:  # or a candidate could starve it, to have a task skipped
        baseline = run_untimed(
            bench.quiet(), driver, engines.baseline, plan, public=True, done=baseline.results
        )
        if baseline.failure is None:
            bench.progress.warn("The baseline failed beside the other side, but not when alone.")
    return UntimedPair(baseline, candidate)


def results_to_compare(pair: UntimedPair[ResultT], required: int) -> Sequence[ResultT]:
    """Return the candidate's results for the tasks that the baseline could do.

    Raises RunError if the candidate failed on one of those, or else if the baseline failed on one
    of the first `required`.
    """
    possible = len(pair.baseline.results)
    if pair.baseline.failure is not None and possible < required:
        raise pair.baseline.failure
    failure = pair.candidate.failure
    if failure is not None and len(pair.candidate.results) < possible:
        task = pair.candidate.failed_task
        if task is None or failure.detail.startswith(task.label):
            raise failure
        raise RunError(failure.code, f"{task.label}:\n{failure.detail}")
    return pair.candidate.results[:possible]
