"""Measures what BASE can serve, and adds the load to a model's plan."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import median
from time import monotonic

from msgspec import structs

from mlx_referee.compare.drawing import RequestDrawer
from mlx_referee.compare.first_look import Look, TurnDriver
from mlx_referee.compare.load import sizing
from mlx_referee.compare.load.schedules import latencies_of
from mlx_referee.compare.load.sizing import LoadPacing, LoadWork
from mlx_referee.compare.plan import ComparisonPlan, Work
from mlx_referee.formats.comparison import Lengths
from mlx_referee.formats.load import HIGHEST_RATE, LOAD, PlannedLoad
from mlx_referee.formats.types import COMPARED_SIDES, Side
from mlx_referee.measure.alternation import run_alone
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.driver import new_noise_seed
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.runtime import load_runtime
from mlx_referee.stats import significant

BURST_REQUESTS = 8
_MOST_BURSTS = 3
_ENOUGH_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class LoadPlanner:
    """`bench` is that of the sessions. The first look's is no guide, since both sides share it."""

    bench: Bench
    driver: TurnDriver
    baseline: Engine
    drawer: RequestDrawer
    looks: Mapping[Side, Look]
    deadline: float
    overhead_seconds: float
    """What a session takes in which no side is on the clock."""

    def add_to(self, plan: ComparisonPlan, work: Work) -> ComparisonPlan:
        load = work.load
        is_wanted = work.timed and (work.only is None or any(map(_is_a_load, work.only)))
        if load is None or not is_wanted:
            return plan
        share = sizing.SHARE_OF_TIME if plan.workloads else 1
        lengths = load.lengths or self._lengths(load, share * self._longest_session(work))
        planned = PlannedLoad(
            rates=tuple(load.rates),
            prompt_tokens=lengths.prompt,
            reply_tokens=lengths.reply,
            limits=load.limits,
        )
        lacking = [COMPARED_SIDES[side] for side, look in self.looks.items() if LOAD in look.lacks]
        if lacking:
            reason = f"{' and '.join(lacking)} cannot take requests while others run"
            return replace(plan, load=structs.replace(planned, skipped=reason))

        capacity = self._measure_capacity(lengths)
        rates = tuple(load.rates) or (sizing.usual_rate(capacity),)
        planned = structs.replace(planned, rates=rates, base_capacity=significant(capacity, 3))
        head_capacity = capacity / self._head_slowness(lengths)
        pacing = LoadPacing.estimated(rates, [capacity, head_capacity])
        if minutes := self._minutes_needed(pacing.least_seconds / share, work):
            reason = f"the time does not allow it; --time {minutes} would"
            return replace(plan, load=structs.replace(planned, skipped=reason))
        workloads = [*plan.workloads, *(sizing.at_rate(rate, lengths) for rate in rates)]
        return replace(plan, workloads=workloads, load=planned, load_pacing=pacing)

    def _longest_session(self, work: Work) -> float:
        """It is infinite if there is no limit."""
        return (self.deadline - monotonic()) / work.stop.least_sessions - self.overhead_seconds

    def _lengths(self, load: LoadWork, session_seconds: float) -> Lengths:
        seconds = session_seconds / load.rate_count
        return sizing.longest_within(
            sizing.WANTED_SECONDS if math.isinf(seconds) else seconds,
            self.looks["baseline"].pace,
            context=min(look.context for look in self.looks.values()),
        )

    def _head_slowness(self, lengths: Lengths) -> float:
        by_base = sizing.seconds_alone(lengths, self.looks["baseline"].pace)
        return sizing.seconds_alone(lengths, self.looks["candidate"].pace) / by_base

    def _minutes_needed(self, session_seconds: float, work: Work) -> int:
        """Return 0 if such sessions fit. Otherwise allow twice the lack, since paces vary.

        As with any scenario, work that takes less than its workers' loading is done in any case.
        """
        lacking = session_seconds - self._longest_session(work)
        if lacking <= 0 or session_seconds <= self.overhead_seconds or work.stop.seconds is None:
            return 0
        return math.ceil((work.stop.seconds + 2 * work.stop.least_sessions * lacking) / 60)

    def _measure_capacity(self, lengths: Lengths) -> float:
        """Return the requests a second that BASE serves, if it has several to do at once."""
        self.bench.progress.stage("Measuring what BASE can sustain")
        burst = sizing.at_rate(HIGHEST_RATE, lengths)
        seconds: list[float] = []
        with load_runtime(self.bench.quiet(), self.baseline) as runtime:
            self.driver.prepare(runtime, new_noise_seed())
            run_alone(self.driver, runtime, self.drawer.opening(burst))
            while len(seconds) < _MOST_BURSTS and sum(seconds) < _ENOUGH_SECONDS:
                schedule = self.drawer.schedule(burst, BURST_REQUESTS)
                [result] = run_alone(self.driver, runtime, [schedule])
                seconds.append(latencies_of(result).seconds)
        return BURST_REQUESTS / median(seconds)


def _is_a_load(scenario: str) -> bool:
    return scenario.partition("-")[0] == LOAD
