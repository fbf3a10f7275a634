"""Times one session after another, until the interval is narrow enough or the time is up."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from time import monotonic

from msgspec import structs

from mlx_referee.compare.conclusion import speedup_over
from mlx_referee.compare.drawing import RequestDrawer
from mlx_referee.compare.first_look import TurnDriver
from mlx_referee.compare.load.schedules import load_runs, with_few_replies
from mlx_referee.compare.load.sizing import SHARE_OF_TIME, WANTED_REQUESTS, LoadPacing, has_enough
from mlx_referee.compare.pacing import Outlook, goes_within
from mlx_referee.compare.plan import Work
from mlx_referee.compare.timed_text import TimedText
from mlx_referee.compare.workloads import ScenarioWork
from mlx_referee.formats.comparison import Stop
from mlx_referee.formats.load import load_name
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
    load_pacing: LoadPacing | None = None


class SessionSeries:
    """Its `sessions` and `text` are whole at any moment, so an interrupt loses only one session."""

    def __init__(self, work: Work, plan: SeriesPlan, drawer: RequestDrawer) -> None:
        self._work = work
        self._plan = plan
        self._drawer = drawer
        self._goes = Counter[str]()
        self._names = [workload.name for workload in plan.workloads if not workload.rate]
        self._load_share = SHARE_OF_TIME if self._names else 1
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
                stop = stop_rule.reason_to_stop(
                    self.sessions,
                    self._names,
                    has_time=outlook.sessions_left > 0,
                    load_goes_on=self._load_pacing() is not None,
                )
        return stop

    def _time_one(
        self, runner: SessionRunner[Turn, TurnResult], order: Sequence[Engine], seconds: float
    ) -> None:
        rates: Sequence[float] = ()
        requests = 0
        if pacing := self._load_pacing():
            rates = pacing.rates
            requests = pacing.requests_within(seconds * self._load_share, self._work.stop)
            if self._work.quick:
                requests = min(requests, WANTED_REQUESTS)
            seconds -= pacing.seconds_for(requests)
        goes = goes_within(0 if self._work.quick else seconds, self._go_seconds())
        goes |= {load_name(rate): requests for rate in rates}
        workloads = [each for each in self._plan.workloads if each.name in goes]
        plan = self._drawer.session(workloads, goes)
        finished = runner.run(order, plan)
        self.first_timed_at = runner.first_timed_at
        self.text.add(plan.noise_seed, with_few_replies(finished.results))
        loads = load_runs(rates, finished.results)
        self.sessions.append(structs.replace(finished.record, loads=loads))
        self._goes.update(goes)

    def _load_pacing(self) -> LoadPacing | None:
        """Return None if the next session is to have no load."""
        pacing = self._plan.load_pacing
        if pacing is None or has_enough(self.sessions):
            return None
        return pacing.after(self.sessions)

    def _go_seconds(self) -> Mapping[str, float]:
        if not self.sessions:
            return {name: self._plan.go_seconds[name] for name in self._names}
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
        timed = sum(session.timed_seconds for session in self.sessions)
        if done:
            between = monotonic() - began - timed - pairing.load_seconds
            loading = pairing.latest_load_seconds / (1 + len(self._plan.settings.spare_cores))
            if self._plan.settings.schedule == "exclusive":
                loading = pairing.load_seconds / done
            overhead = max(between, 0) / done + loading
            paid_ahead = loading * pairing.sessions_waiting
        pacing = self._load_pacing()
        for_the_load = pacing.wanted_seconds(self._work.stop) if pacing else 0
        return Outlook(
            stop=self._work.stop,
            done=done,
            seconds_left=self._plan.deadline - monotonic() + paid_ahead,
            overhead_seconds=overhead,
            timed_so_far=timed,
            wanted_seconds=for_the_load / self._load_share,
        )

    def _estimate(self) -> str:
        """With few sessions an interval would be too wide to say anything."""
        count = len(self.sessions)
        if count == 1 or not self._names:
            return f"{count} done"
        speedup = speedup_over(self.sessions, self._names)
        width = f" ±{speedup.half_width:.1%}" if speedup.half_width < _WIDEST_SHOWN else ""
        return f"{count} done, speedup so far {speedup.estimate.ratio:.3f}{width}"
