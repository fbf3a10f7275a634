"""Times two sides on one model: takes a first look, sizes the work, and checks what was written."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from statistics import fmean
from time import monotonic

from msgspec import structs

from mlx_referee.compare import recall, timed_text, timing_terms
from mlx_referee.compare.checks import names
from mlx_referee.compare.checks.verdicts import JudgedCase
from mlx_referee.compare.drawing import RequestDrawer
from mlx_referee.compare.first_look import FirstLook, Look, Trials, TurnDriver
from mlx_referee.compare.interruption import InterruptedModel
from mlx_referee.compare.load.planning import LoadPlanner
from mlx_referee.compare.pacing import Outlook
from mlx_referee.compare.plan import ComparisonPlan, Sizing, Work, make_plan
from mlx_referee.compare.session_series import SeriesPlan, SessionSeries
from mlx_referee.compare.side_options import lossy_options
from mlx_referee.compare.testbed import CHUNK_TOKENS, ModelBench
from mlx_referee.compare.timed_text import TimedText
from mlx_referee.compare.trouble import trouble_of
from mlx_referee.compare.workloads import ScenarioWork, SidePace, at_scale, paces_to_size_by
from mlx_referee.errors import RunError
from mlx_referee.formats.comparison import OVERALL, Check, ModelRecord
from mlx_referee.formats.scenarios import KINDS
from mlx_referee.formats.types import SIDES, Side
from mlx_referee.interrupts import Interrupted
from mlx_referee.isolation.caps import spare_cores, usable_cores
from mlx_referee.isolation.linux import gpu_devices
from mlx_referee.measure.driver import SessionPlan, new_noise_seed
from mlx_referee.measure.drivers.completions.driver import OwnLoop
from mlx_referee.measure.drivers.shared_noise.driver import SharedNoise
from mlx_referee.measure.drivers.shared_noise.streaming import vocabulary_of
from mlx_referee.measure.engine import Contenders
from mlx_referee.measure.reference import as_reference
from mlx_referee.measure.sessions import STINT_SECONDS, SessionSettings
from mlx_referee.measure.untimed import run_both_untimed, untimed_work

GPU_SETTLE_SECONDS = 20.0
GPU_STINT_SECONDS = 0.5
"""The longest. After each stint the referee waits until the card is idle."""
_GPU_STINT_STEPS = 15
_SHORTEST_GPU_STINT_SECONDS = 0.08
"""A quick step is mostly the host's time, and a shared host changes its speed within a second."""
_LOADS_A_SESSION = 1.6
"""A first estimate of a session's time off the clock, with the opening and the workers' end."""
_STEPS_A_CHUNK = 3
_NO_YARDSTICK = "The checks found a fault or a change here, so BASE is no yardstick for HEAD."
_INTERRUPTED = "The comparison was interrupted."


class ModelTiming:
    """Make it before the checks, since it gets ready during them. `close` must be called.

    Each side runs its own loop and sampler. But a runtime.py has no loop except the one that takes
    the referee's noise, so with such a side both get that noise.
    """

    def __init__(self, model: ModelBench, engines: Contenders, work: Work, began: float) -> None:
        """The model's time counts from `began`."""
        self._model = model
        self._engines = engines
        self._work = work
        self._began = began
        self._deadline = began + (work.stop.seconds or math.inf)
        self._reference = as_reference(engines.baseline)
        self._bench = model.bench
        self._driver: TurnDriver = SharedNoise(model.bench, self._reference)
        if engines.are_shipped:
            self._bench = replace(model.bench, role="completions")
            self._driver = OwnLoop(vocabulary_of(model.bench))
        self._tokenizing = ThreadPoolExecutor(1)
        self._drawer = self._tokenizing.submit(RequestDrawer.of, model.bench.quiet(), model.texts)
        looking = self._bench.on_all_cores()
        together = model.pairs_that_fit() > 0
        if together:
            looking = looking.for_two_at_once(usable_cores())
        self._first_look = FirstLook(
            looking, self._driver, engines, self._drawer.result, together=together
        )
        if model.compiles_beside_the_checks:
            self._first_look.compile_ahead()

    def close(self) -> None:
        self._first_look.close()
        self._tokenizing.shutdown()

    def run(self, record: ModelRecord, judged: Sequence[JudgedCase]) -> ModelRecord:
        """If the record is not to be `timed`, the sides generate only to be replayed."""
        try:
            with closing(self._first_look):
                looks, plan = self._look_and_plan(judged)
                to_check = [each for each in plan.workloads if self._has_a_yardstick(judged, each)]
                recalled = self._recall(to_check, by_text=record.checked_by == "text")
            plan = self._with_load(plan, looks)
            to_check = [each for each in plan.workloads if self._has_a_yardstick(judged, each)]
        except (RunError, OSError) as error:
            return structs.replace(record, trouble=trouble_of(error, "run"))
        if record.timed:
            record = structs.replace(record, scenarios=tuple(plan.asked), load=plan.load)
        share_options = self._engines.baseline.options == self._engines.candidate.options
        if self._work.share_an_engine and share_options:
            lacks = {side: look.lacks for side, look in looks.items()}
            lost = timing_terms.lost_scenarios(record, lacks)
            record = structs.replace(record, findings=(*lost, *record.findings))
        if not plan.workloads:
            return record

        try:
            if record.timed:
                series = self._series_plan(plan.workloads, looks)
                series = replace(series, load_pacing=plan.load_pacing)
                record = self._timed(record, series, to_check)
            else:
                checks = self._checks(self._generate_untimed(to_check), plan.workloads, to_check)
                record = structs.replace(record, checks=checks)
        except (RunError, OSError) as error:  # no session counts whose text was not checked
            return structs.replace(record, trouble=trouble_of(error, "run"))
        if recalled:
            record = structs.replace(record, checks=recall.with_recall(record.checks, recalled))
        return record

    def _look_and_plan(
        self, judged: Sequence[JudgedCase]
    ) -> tuple[dict[Side, Look], ComparisonPlan]:
        work = self._work
        self._bench.progress.stage("Taking both sides' pace")
        trials = Trials(
            crashes_in={side: timing_terms.crashes_in(judged, side) for side in SIDES},
            has_a_batch="batch" in work.wanted_kinds,
            has_load=work.load is not None,
            has_long_prompts=work.has_long_prompts,
            context=self._model.timed_context(self._engines),
            depth=lambda load: work.seconds_for_depth(self._session_seconds(load)),
        )
        looks = self._first_look.take(trials)
        sizing = Sizing(
            paces=paces_to_size_by([look.pace for look in looks.values()]),
            lacks={side: {*looks[side].lacks, *trials.crashes_in[side]} for side in SIDES},
            session_seconds=self._session_seconds(self._start_seconds(looks)),
            context=min(look.context for look in looks.values()),
        )
        return looks, make_plan(work, sizing)

    def _with_load(self, plan: ComparisonPlan, looks: Mapping[Side, Look]) -> ComparisonPlan:
        load_seconds = _load_seconds(looks)
        planner = LoadPlanner(
            bench=self._bench,
            driver=self._driver,
            baseline=self._engines.baseline,
            drawer=self._drawer.result(),
            looks=looks,
            deadline=self._deadline - load_seconds,
            overhead_seconds=_overhead(load_seconds, self._settings(self._bench.max_tokens)),
        )
        return planner.add_to(plan, self._work)

    def _recall(self, workloads: Sequence[ScenarioWork], *, by_text: bool) -> Check | None:
        """A runtime.py needs no such check, since its replay holds every logit."""
        engines = self._engines
        long_ones = [each for each in workloads if each.max_tokens > recall.FROM_TOKENS]
        if not long_ones or not engines.are_shipped:
            return None
        longest = max(long_ones, key=lambda each: each.max_tokens)
        if by_text:
            return recall.skipped_recall(longest.name, "a side gives no log-probabilities")
        if (engines.baseline.options or engines.candidate.options) and not engines.has_a_server:
            return recall.skipped_recall(longest.name, "a side has options")
        request = recall.recall_request(self._drawer.result(), longest.max_tokens)
        return recall.judge_recall(longest.name, self._first_look.complete(request))

    def _timed(
        self, record: ModelRecord, plan: SeriesPlan, to_check: Sequence[ScenarioWork]
    ) -> ModelRecord:
        series = SessionSeries(self._work, plan, self._drawer.result())
        try:
            stopped_by = series.run(self._bench, self._driver, self._engines)
            checks = self._checks(series.text, plan.workloads, to_check)
        except Interrupted as cause:
            rows = [*(each.name for each in plan.workloads), OVERALL]
            checks = tuple(Check(name=row, outcome="skipped", reason=_INTERRUPTED) for row in rows)
            record = structs.replace(record, stopped_by="interrupt", checks=checks)
            raise InterruptedModel(cause, self._with_sessions(record, series)) from None
        record = structs.replace(record, stopped_by=stopped_by, checks=checks)
        return self._with_sessions(record, series)

    def _with_sessions(self, record: ModelRecord, series: SessionSeries) -> ModelRecord:
        if len(series.sessions) < 2 or series.first_timed_at is None:  # an interval needs two
            return record
        before = round(series.first_timed_at - self._began, 1)
        return structs.replace(
            record, sessions=tuple(series.sessions), seconds_before_timing=before
        )

    def _start_seconds(self, looks: Mapping[Side, Look]) -> float:
        """A server loads so quickly that even its shortest opening takes longer."""
        if not self._engines.has_a_server:
            return _load_seconds(looks)
        shortest = [at_scale(kind, 0) for kind in KINDS if kind in self._work.wanted_kinds]
        opening = sum(each.seconds([looks["baseline"].pace]) for each in shortest)
        return _load_seconds(looks) + opening

    def _session_seconds(self, load_seconds: float) -> float:
        outlook = Outlook(
            stop=self._work.stop,
            done=0,
            seconds_left=self._deadline - monotonic() - load_seconds,
            overhead_seconds=_overhead(load_seconds, self._settings(self._bench.max_tokens)),
        )
        return outlook.timed_seconds

    def _settings(self, tokens: int, step_seconds: float = math.inf) -> SessionSettings:
        """`tokens` is the length of the longest request."""
        bench = self._bench
        pairs = self._model.pairs_that_fit(tokens=tokens)
        return SessionSettings(
            schedule="interleaved" if pairs else "exclusive",
            stint_seconds=self._stint_seconds(step_seconds),
            settle_seconds=GPU_SETTLE_SECONDS if bench.on_gpu else 0,
            # Both sides have to be loaded at once, and a server starts threads all the time.
            holds_threads=pairs > 0 and not self._engines.has_a_server,
            spare_cores=spare_cores(bench.launcher.cores)[: max(pairs * 3 // 4 - 1, 0)],
        )

    def _stint_seconds(self, step_seconds: float) -> float:
        """A freeze does not stop a server at a URL, nor one on a GPU that MLX does not see."""
        bench = self._bench
        may_use_a_gpu = bench.launcher.settings.device != "cpu" and bool(gpu_devices())
        is_unwatched = self._engines.has_a_server and may_use_a_gpu and not bench.on_gpu
        if self._engines.has_a_url or is_unwatched:
            return math.inf
        if not bench.on_gpu:
            return STINT_SECONDS
        wanted = max(_GPU_STINT_STEPS * step_seconds, _SHORTEST_GPU_STINT_SECONDS)
        return min(wanted, GPU_STINT_SECONDS)

    def _series_plan(
        self, workloads: Sequence[ScenarioWork], looks: Mapping[Side, Look]
    ) -> SeriesPlan:
        """Leave time at the end for the reference to load, and to go through its sample."""
        paces = [look.pace for look in looks.values()]
        go_seconds = {each.name: each.seconds(paces) for each in workloads}
        to_read = sum(_reading_seconds(each, paces[0]) for each in workloads)
        if self._engines.has_a_server:
            to_read += timed_text.seconds_on_a_server(len(workloads), paces[0].step_seconds)
        to_replay = sum(go_seconds.values()) * timed_text.GOES_TO_REPLAY
        for_the_text = _load_seconds(looks) + (to_read if self._engines.are_shipped else to_replay)
        longest_step = max(pace.step_seconds for pace in paces)
        settings = self._settings(max(each.max_tokens for each in workloads), longest_step)
        return SeriesPlan(
            workloads=workloads,
            go_seconds=go_seconds,
            overhead_seconds=_overhead(self._start_seconds(looks), settings),
            deadline=self._deadline - for_the_text,
            settings=settings,
        )

    def _has_a_yardstick(self, judged: Sequence[JudgedCase], workload: ScenarioWork) -> bool:
        if lossy_options(self._engines.candidate.options) and not self._engines.has_a_server:
            return False
        also_needs = [names.OWN_TYPE] if self._bench.on_gpu else []
        if self._engines.are_shipped:
            also_needs.append(names.SAMPLER)
        return timing_terms.base_is_a_yardstick(judged, workload.kind, also_needs)

    def _generate_untimed(self, workloads: Sequence[ScenarioWork]) -> TimedText:
        text = TimedText()
        if not workloads:
            return text
        drawer = self._drawer.result()
        goes = min(self._work.stop.sessions or math.inf, timed_text.GOES_TO_REPLAY)
        turns = [turn for each in list(workloads) * int(goes) for turn in drawer.go(each)]
        plan = SessionPlan(tasks=turns, noise_seed=new_noise_seed())
        together = self._model.pairs_that_fit() > 0
        bench = self._bench.for_two_at_once(usable_cores()) if together else self._bench
        work = untimed_work(plan) * (1 if together else 2)
        bench.progress.stage("Generating with both sides", work)
        pair = run_both_untimed(bench, self._driver, self._engines, plan, together=together)
        results = [pair.baseline.whole(), pair.candidate.whole()]
        text.add(plan.noise_seed, dict(zip(SIDES, results, strict=True)))
        return text

    def _checks(
        self, text: TimedText, done: Sequence[ScenarioWork], to_check: Sequence[ScenarioWork]
    ) -> tuple[Check, ...]:
        scenarios = [each.name for each in to_check]
        unchecked = [each.name for each in done if each not in to_check]
        checks = []
        if not scenarios:
            unchecked.append(OVERALL)
        elif isinstance(self._driver, SharedNoise):
            checks = text.replay(self._driver, scenarios)
        elif self._engines.has_a_server:
            checks = text.read_on_base(self._bench, self._engines.baseline, scenarios)
        else:
            checks = text.read(self._model.bench.on_all_cores(), self._reference, scenarios)
        checks += [Check(name=name, outcome="skipped", reason=_NO_YARDSTICK) for name in unchecked]
        return tuple(checks)


def _load_seconds(looks: Mapping[Side, Look]) -> float:
    return fmean(look.load_seconds for look in looks.values())


def _reading_seconds(workload: ScenarioWork, pace: SidePace) -> float:
    """The reference reads in chunks, each of which also has the fixed costs of a few steps."""
    chunks = workload.tokens / CHUNK_TOKENS
    a_go = pace.prefill(workload.tokens) + chunks * _STEPS_A_CHUNK * pace.step_seconds
    return timed_text.GOES_TO_READ * a_go


def _overhead(load_seconds: float, settings: SessionSettings) -> float:
    if settings.schedule == "exclusive":
        return 2 * _LOADS_A_SESSION * load_seconds
    return _LOADS_A_SESSION * load_seconds / math.sqrt(1 + len(settings.spare_cores))
