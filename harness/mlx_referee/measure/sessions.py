"""The session loop. It times two engines in paired sessions, and has all that they did checked.

A session is a fresh worker for each side, the same tasks, and only one of them running.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Generic

from mlx_referee.formats.timings import Counters, FirstRequests, Schedule, Session, WorkerRun
from mlx_referee.formats.types import Side
from mlx_referee.measure.alternation import Alternation, run_alone
from mlx_referee.measure.bench import LOAD_WORK, Bench
from mlx_referee.measure.driver import (
    WHOLE_TASK,
    Driver,
    ErrorCollector,
    Pace,
    ResultT,
    SessionPlan,
    SideResults,
    Stint,
    TaskT,
    TimingDriver,
)
from mlx_referee.measure.engine import Contenders, Engine, blaming
from mlx_referee.measure.fidelity import Budget, Judgement
from mlx_referee.measure.pairing import Cores, Pairing, open_pairing
from mlx_referee.measure.runtime import LoadedRuntime
from mlx_referee.measure.settling import Settler
from mlx_referee.measure.thread_cores import ThreadHolder
from mlx_referee.measure.untimed import run_untimed
from mlx_referee.stats import significant

STINT_SECONDS = 0.15
FIRST_TIMED = "The first timed request begins."
_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class SessionSettings:
    """How the sides share the machine."""

    schedule: Schedule
    stint_seconds: float = STINT_SECONDS
    settle_seconds: float = 0.0
    """How long a measurement may wait in all, for a machine that is slow or hot."""
    spare_cores: Sequence[Cores] = ()
    """Sets of cores, on each of which a later session's workers may load beside the next one's."""
    holds_threads: bool = False
    """Whether each side's busiest threads may be held to a core each. Never in a contest."""


@dataclass(frozen=True)
class Measurement:
    sessions: dict[int, Session]
    """By their indexes in the whole run. `estimate_speedups` turns them into intervals."""
    judgement: Judgement
    """The candidate's."""


def measure(
    bench: Bench,
    driver: Driver[TaskT, ResultT],
    engines: Contenders,
    plans: Mapping[int, SessionPlan[TaskT]],
    *,
    settings: SessionSettings,
    rule: Budget,
    hidden: bool,
) -> Measurement:
    """Time a session for each plan. Raises RunError if a side that was timed is another model."""
    collectors = {engines.candidate: driver.collector()}
    if engines.rival is not None:
        collectors = {engines.rival: driver.collector(), **collectors}
    sessions = time_sessions(
        bench, driver, engines, plans, settings=settings, collectors=collectors
    )
    # Only at the end, or the time of a failure would say where on hidden data it was.
    for engine, collector in collectors.items():
        judgement = driver.judge(rule, collector.errors(), hidden)
        if judgement.failure is not None:
            raise engine.blame(judgement.failure)
    return Measurement(sessions, judgement)


def time_sessions(
    bench: Bench,
    driver: Driver[TaskT, ResultT],
    engines: Contenders,
    plans: Mapping[int, SessionPlan[TaskT]],
    *,
    settings: SessionSettings,
    collectors: Mapping[Engine, ErrorCollector[ResultT]],
) -> dict[int, Session]:
    """Time a session for each plan. The times count only once the collectors' errors pass."""
    workers = 3 if engines.rival else 2
    work = workers * sum(LOAD_WORK + plan.work for plan in plans.values())
    bench.progress.stage(f"Timing {len(plans)} paired sessions ({settings.schedule})", work)
    timed_engines = [engines.rival or engines.baseline, engines.candidate]
    sessions = {}
    with open_pairing(bench, len(plans), settings.spare_cores) as pairing:
        runner = SessionRunner(pairing, driver, settings)
        # The side that starts alternates on a machine, and between machines.
        for number, (index, plan) in enumerate(plans.items(), start=min(plans)):
            order = timed_engines[::-1] if number % 2 else timed_engines
            timed = runner.run(order, plan)
            sessions[index] = timed.record
            trusted = timed.results["baseline"]
            if engines.rival is not None:  # it may not set the budget, so the baseline has to
                trusted = run_untimed(pairing.bench, driver, engines.baseline, plan).whole()
            for engine, collector in collectors.items():
                with blaming(engine):
                    collector.add(plan.noise_seed, trusted, timed.results[engine.side])
    return sessions


@dataclass(frozen=True)
class FinishedSession(Generic[ResultT]):
    record: Session
    results: Mapping[Side, Sequence[ResultT]]


class SessionRunner(Generic[TaskT, ResultT]):
    """Runs one session after another."""

    def __init__(
        self, pairing: Pairing, driver: TimingDriver[TaskT, ResultT], settings: SessionSettings
    ) -> None:
        self._pairing = pairing
        self._bench = pairing.bench
        self._driver = driver
        self._settings = settings
        self._settler = Settler(pairing.watch, settings.settle_seconds)
        self._threads = ThreadHolder(self._bench.launcher.cores, is_wanted=settings.holds_threads)
        self._openings: dict[LoadedRuntime, list[ResultT]] = {}
        self.first_timed_at: float | None = None

    def run(self, order: Sequence[Engine], plan: SessionPlan[TaskT]) -> FinishedSession[ResultT]:
        if self._settings.schedule == "interleaved":
            had_given_up = self._threads.has_given_up
            sides = self._run_together(order, plan)
            if self._threads.has_given_up and not had_given_up:
                _log.debug("A side started threads while it was held, so this is timed again.")
                sides = self._run_together(order, plan)
        else:
            sides = self._run_together(order[:1], plan) | self._run_together(order[1:], plan)
        record = Session(
            first=order[0].side,
            schedule=self._settings.schedule,
            baseline=self._record(sides["baseline"], sides["baseline"]),
            candidate=self._record(sides["candidate"], sides["baseline"]),
            settling=self._settler.take_record(),
            first_requests=_first_requests(sides) if plan.opening else None,
        )
        return FinishedSession(record, {side: each.timed for side, each in sides.items()})

    def _run_together(
        self, engines: Sequence[Engine], plan: SessionPlan[TaskT]
    ) -> dict[Side, SideResults[ResultT]]:
        with self._pairing.loaded(engines, partial(self._prime, plan=plan)) as runtimes:
            warm_ups = self._warm_up_until_steady(runtimes, plan)
            stint = Stint(self._settings.stint_seconds, self._baseline_pace(warm_ups))
            if self._pairing.watch and self._pairing.watch.needs_whole_tasks:
                stint = WHOLE_TASK
            with self._threads.holding(runtimes):
                timed = self._time(runtimes, plan, stint)
            return {
                runtime.engine.side: SideResults(
                    warm_up=[*self._openings.pop(runtime), *warm_ups[runtime.engine.side]],
                    timed=timed[runtime],
                    load_seconds=None if runtime.engine.is_at_a_url else runtime.load_seconds,
                    out_of_turn_seconds=runtime.clock.out_of_turn_seconds,
                    card_bytes=runtime.count_card_memory(),
                )
                for runtime in runtimes
            }

    def _prime(self, runtime: LoadedRuntime, plan: SessionPlan[TaskT]) -> None:
        is_first = self._bench.kernels.awaits(runtime.engine)
        self._openings[runtime] = []
        if plan.opening:
            self._driver.prepare(runtime, plan.noise_seed)
            with self._threads.watching(runtime):
                self._openings[runtime] = run_alone(self._driver, runtime, plan.opening)
        elif is_first or self._bench.on_gpu:  # there, all workers then compile at the same time
            self._warm_up(runtime, plan)
        if is_first and self._bench.on_gpu:
            run_alone(self._driver, runtime, plan.rehearsal)

    def _baseline_pace(self, warm_ups: Mapping[Side, Sequence[ResultT]]) -> Pace | None:
        results = warm_ups.get("baseline")
        return self._driver.pace(results) if results else None

    def _warm_up(self, runtime: LoadedRuntime, plan: SessionPlan[TaskT]) -> list[ResultT]:
        self._driver.prepare(runtime, plan.noise_seed)
        return run_alone(self._driver, runtime, plan.warm_up)

    def _warm_up_until_steady(
        self, runtimes: Sequence[LoadedRuntime], plan: SessionPlan[TaskT]
    ) -> dict[Side, list[ResultT]]:
        latest: dict[Side, list[ResultT]] = {}

        def warm_up_all() -> float | None:
            for runtime in runtimes:
                latest[runtime.engine.side] = self._warm_up(runtime, plan)
            pace = self._baseline_pace(latest)
            return pace.decode if pace else None

        self._settler.settle(warm_up_all)
        self._bench.progress.advance(len(runtimes) * sum(task.work for task in plan.warm_up))
        return latest

    def _time(
        self, runtimes: Sequence[LoadedRuntime], plan: SessionPlan[TaskT], stint: Stint
    ) -> dict[LoadedRuntime, list[ResultT]]:
        for runtime in runtimes:
            runtime.clock.out_of_turn_seconds = 0.0  # only what the timed tasks pay for is shown
        if self.first_timed_at is None:
            _log.debug(FIRST_TIMED)
            self.first_timed_at = monotonic()
        alternation = Alternation(self._driver, runtimes, self._bench.progress, stint)
        for number, task in enumerate(plan.tasks):
            # Sides that alternate may share files, so theirs cannot be kept cold for each task.
            if self._bench.cold_files and (number == 0 or len(runtimes) == 1):
                for runtime in runtimes:
                    runtime.make_files_cold()
            alternation.run(task)
        return alternation.results

    def _record(self, side: SideResults[ResultT], baseline: SideResults[ResultT]) -> WorkerRun:
        peak_bytes = max(side.card_bytes, *(result.peak_bytes for result in side.timed))
        run = WorkerRun(
            load_seconds=side.load_seconds,
            warm_up_seconds=sum(result.seconds for result in side.warm_up),
            peak_ram_gb=significant(peak_bytes / 1e9, 3),
            out_of_turn_seconds=side.out_of_turn_seconds,
            counters=Counters(),
            requests=(),
        )
        return self._driver.with_parts(run, side, baseline)


def _first_requests(sides: Mapping[Side, SideResults[ResultT]]) -> FirstRequests:
    return FirstRequests(
        baseline_seconds=sides["baseline"].warm_up[0].seconds,
        candidate_seconds=sides["candidate"].warm_up[0].seconds,
    )
