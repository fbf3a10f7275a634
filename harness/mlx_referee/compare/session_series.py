"""Times one session after another, until the interval is narrow enough or the time is up."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from time import monotonic

from mlx_referee.compare.conclusion import speedup_over
from mlx_referee.compare.drawing import RequestDrawer
from mlx_referee.compare.first_look import TurnDriver
from mlx_referee.compare.pacing import Outlook, goes_within
from mlx_referee.compare.plan import Work
from mlx_referee.compare.timed_text import TimedText
from mlx_referee.compare.workloads import ScenarioWork
from mlx_referee.formats.comparison import Stop
from mlx_referee.formats.timings import Session
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.engine import Contenders, Engine
from mlx_referee.measure.pairing import Pairing, open_pairing
from mlx_referee.measure.scenarios.turns import Turn, TurnResult
from mlx_referee.measure.sessions import SessionRunner, SessionSettings

_WIDEST_SHOWN = 0.5


@dataclass(frozen=True, kw_only=True)
class SeriesPlan:
    workloads: Sequence[ScenarioWork]
    go_seconds: Mapping[str, float]
    """For each of them, on both sides together."""
    overhead_seconds: float
    """Of a session. Both figures are estimates, until there is a session to go by."""
    deadline: float
    settings: SessionSettings


class SessionSeries:
    """Its `sessions` and `text` are whole at any moment, so an interrupt loses only one session."""

    def __init__(self, work: Work, plan: SeriesPlan, drawer: RequestDrawer) -> None:
        self._work = work
        self._plan = plan
        self._drawer = drawer
        self._goes = Counter[str]()
        self._names = [workload.name for workload in plan.workloads]
        self.sessions: list[Session] = []
        self.text = TimedText()
        self.first_timed_at: float | None = None

    def run(self, bench: Bench, driver: TurnDriver, engines: Contenders) -> Stop:
        settings = self._plan.settings
        stop_rule = self._work.stop
        progress = bench.progress
        progress.stage(f"Timing paired sessions ({settings.schedule})", total=1)
        order = [engines.baseline, engines.candidate]
        with open_pairing(bench.quiet(), spare_cores=settings.spare_cores) as pairing:
            runner = SessionRunner(pairing, driver, settings)
            began = monotonic()
            outlook = self._outlook(pairing, began)
            share_done = 0.0
            stop = None
            while stop is None:
                pairing.sessions_to_load = outlook.sessions_left
                self._time_one(runner, order, outlook.timed_seconds)
                order.reverse()
                outlook = self._outlook(pairing, began)
                progress.estimate(self._estimate())
                progress.advance(outlook.share_done - share_done)
                share_done = outlook.share_done
                has_time = outlook.sessions_left > 0
                stop = stop_rule.reason_to_stop(self.sessions, self._names, has_time=has_time)
        return stop

    def _time_one(
        self, runner: SessionRunner[Turn, TurnResult], order: Sequence[Engine], seconds: float
    ) -> None:
        goes = goes_within(0 if self._work.quick else seconds, self._go_seconds())
        plan = self._drawer.session(self._plan.workloads, goes)
        finished = runner.run(order, plan)
        self.first_timed_at = runner.first_timed_at
        self.text.add(plan.noise_seed, finished.results)
        self.sessions.append(finished.record)
        self._goes.update(goes)

    def _go_seconds(self) -> Mapping[str, float]:
        if not self.sessions:
            return self._plan.go_seconds
        runs = [run for each in self.sessions for run in (each.baseline, each.candidate)]
        return {
            name: sum(run.seconds_in(name) for run in runs) / self._goes[name]
            for name in self._names
        }

    def _outlook(self, pairing: Pairing, began: float) -> Outlook:
        """Workers load for several sessions at once, so each of those has a share of that time."""
        done = len(self.sessions)
        overhead = self._plan.overhead_seconds
        paid_ahead = 0.0
        if done:
            timed = sum(session.timed_seconds for session in self.sessions)
            between = monotonic() - began - timed - pairing.load_seconds
            loading = pairing.latest_load_seconds / (1 + len(self._plan.settings.spare_cores))
            if self._plan.settings.schedule == "exclusive":
                loading = pairing.load_seconds / done
            overhead = max(between, 0) / done + loading
            paid_ahead = loading * pairing.sessions_waiting
        return Outlook(
            stop=self._work.stop,
            done=done,
            seconds_left=self._plan.deadline - monotonic() + paid_ahead,
            overhead_seconds=overhead,
        )

    def _estimate(self) -> str:
        """With few sessions an interval would be too wide to say anything."""
        count = len(self.sessions)
        if count == 1:
            return "1 done"
        speedup = speedup_over(self.sessions, self._names)
        width = f" ±{speedup.half_width:.1%}" if speedup.half_width < _WIDEST_SHOWN else ""
        return f"{count} done, speedup so far {speedup.estimate.ratio:.3f}{width}"
