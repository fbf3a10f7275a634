"""Measures two prepared sides on one model: a first look, the timed sessions, and the replay."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from mlx_referee.compare.replay_checks import check_fidelity
from mlx_referee.compare.conclusion import same_model
from mlx_referee.compare.first_look import Look, look_at_both, sampler_check
from mlx_referee.compare.plan import MOST_ROUNDS, ComparisonPlan, Work, filling_its_time, make_plan
from mlx_referee.compare.testbed import ModelBench
from mlx_referee.compare.trouble import find_damage, trouble_of
from mlx_referee.errors import RunError, UsageError
from mlx_referee.formats.comparison import PAST_1024, Check, ModelRecord
from mlx_referee.formats.scenarios import Scenario
from mlx_referee.formats.types import Side
from mlx_referee.isolation.caps import usable_cores
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.driver import SessionPlan, new_noise_seed
from mlx_referee.measure.drivers.shared_noise.driver import SharedNoise
from mlx_referee.measure.drivers.shared_noise.prompts import Drawer, draw_session
from mlx_referee.measure.drivers.shared_noise.turns import Turn
from mlx_referee.measure.engine import Contenders, Engine
from mlx_referee.measure.reference import as_reference, require_float32
from mlx_referee.measure.sessions import SessionSettings, time_sessions
from mlx_referee.measure.transform import transform_weights
from mlx_referee.measure.untimed import run_both_untimed, untimed_work
from mlx_referee.storage.cache import machine_lock, temporary_folder

GPU_SETTLE_SECONDS = 20.0
CPU_WARM_UP_PROMPT_TOKENS = 12
CPU_WARM_UP_OUTPUT_TOKENS = 3
"""On a CPU, the warm-up is cut to the least that compiles the kernels."""


def measure_model(model: ModelBench, base: Engine, head: Engine, work: Work) -> ModelRecord:
    """Return what was found. If a side or the machine fails, the record's `trouble` says so."""
    try:
        record = _measure(model, base, head, work)
    except UsageError:
        if damage := find_damage(model.bench, [base, head]):
            return structs.replace(model.record, trouble=damage)
        raise
    if record.trouble is None and same_model(record) is not False:
        return record
    if damage := find_damage(model.bench, [base, head]):
        return structs.replace(model.record, trouble=damage)
    return record


def _measure(model: ModelBench, base: Engine, head: Engine, work: Work) -> ModelRecord:
    bench = model.bench
    with machine_lock(bench.progress), temporary_folder() as folder:
        try:
            engines = Contenders(
                baseline=_with_weights(bench, base, folder / "base"),
                candidate=_with_weights(bench, head, folder / "head"),
            )
            driver = SharedNoise(bench, reference=as_reference(engines.baseline))
            corpus = None if work.quick else model.corpus
            looks = look_at_both(driver, engines, corpus, together=model.fits_twice)
            if work.tries_the_reference:
                require_float32(bench, driver.reference)
            lacks = {side: look.lacks for side, look in looks.items()}
            plan = make_plan(work, bench.on_gpu, bench.max_tokens, lacks)
            record = _after_the_first_look(model.record, looks, plan, work)
        except (RunError, OSError) as error:
            return structs.replace(model.record, trouble=trouble_of(error, "load"))

        scenarios = [each for each in plan.scenarios if work.only is None or each.name in work.only]
        if pace := looks["baseline"].pace:
            scenarios = [filling_its_time(each, pace) for each in scenarios]
        probes = [plan.probe] if plan.probe and work.probes else []
        try:
            return _ModelRun(model, driver, engines, work).run(record, scenarios, probes)
        except (RunError, OSError) as error:  # no session counts that the replay has not checked
            return structs.replace(record, trouble=trouble_of(error, "run"))


def _with_weights(bench: Bench, engine: Engine, out: Path) -> Engine:
    """An engine with a transform.py loads what that writes. Any other loads the model itself."""
    if not (engine.code / "transform.py").exists():
        return replace(engine, weights=bench.model_folder)
    bench.progress.stage("Converting the weights")
    out.mkdir()
    converted = replace(engine, weights=out)
    transform_weights(bench, converted)
    return converted


def _after_the_first_look(
    record: ModelRecord, looks: Mapping[Side, Look], plan: ComparisonPlan, work: Work
) -> ModelRecord:
    checks = [sampler_check(looks)]
    if not (work.probes and plan.probe):
        reason = "The model or an engine cannot hold it." if work.probes else "Not asked."
        checks.append(Check(name=PAST_1024, outcome="skipped", reason=reason))
    return structs.replace(
        record,
        imports=tuple(each for look in looks.values() for each in look.imports),
        scenarios=tuple(plan.asked),
        checks=tuple(checks),
    )


class _ModelRun:
    """Has both sides generate, timed or not, and then replays all that they wrote."""

    def __init__(
        self, model: ModelBench, driver: SharedNoise, engines: Contenders, work: Work
    ) -> None:
        self._model = model
        self._bench = model.bench
        self._driver = driver
        self._engines = engines
        self._work = work
        self._replay = driver.collector()

    def run(
        self, record: ModelRecord, scenarios: Sequence[Scenario], probes: Sequence[Scenario]
    ) -> ModelRecord:
        untimed = list(probes)
        if not self._work.timed:
            for scenario in scenarios:
                untimed += [scenario] * (scenario.repeats * self._work.sessions)
        if untimed:
            self._generate_untimed(untimed)
        if self._work.timed and scenarios:
            record = self._with_sessions(record, scenarios)
        if errors := self._replay.errors():
            checks = check_fidelity(self._driver, errors)
            record = structs.replace(record, checks=(*record.checks, *checks))
        return record

    def _generate_untimed(self, scenarios: Sequence[Scenario]) -> None:
        turns = Drawer(self._model.corpus).draw_each(scenarios)
        plan = SessionPlan(tasks=turns, noise_seed=new_noise_seed())
        together = self._model.fits_twice
        bench = self._bench.for_two_at_once(usable_cores()) if together else self._bench
        bench.progress.stage(
            "Generating with both sides", untimed_work(plan) * (1 if together else 2)
        )
        pair = run_both_untimed(bench, self._driver, self._engines, plan, together=together)
        self._replay.add(plan.noise_seed, pair.baseline.whole(), pair.candidate.whole())

    def _with_sessions(self, record: ModelRecord, scenarios: Sequence[Scenario]) -> ModelRecord:
        record = self._with_one_more_round(record, scenarios)
        goes_on = self._work.goes_on
        for _ in range(MOST_ROUNDS - 1):
            if goes_on is None or not goes_on(record):
                break
            self._bench.progress.note("HEAD looks too slow. More sessions may settle it.")
            record = self._with_one_more_round(record, scenarios)
        return record

    def _with_one_more_round(
        self, record: ModelRecord, scenarios: Sequence[Scenario]
    ) -> ModelRecord:
        first = len(record.sessions)
        indexes = range(first, first + self._work.sessions)
        settings = SessionSettings(
            schedule="interleaved" if self._model.fits_twice else "exclusive",
            settle_seconds=GPU_SETTLE_SECONDS if self._bench.on_gpu else 0,
            reuses_kernels=True,
        )
        sessions = time_sessions(
            self._bench,
            self._driver,
            self._engines,
            {index: self._draw_session(scenarios) for index in indexes},
            settings=settings,
            collectors={self._engines.candidate: self._replay},
        )
        return structs.replace(record, sessions=(*record.sessions, *sessions.values()))

    def _draw_session(self, scenarios: Sequence[Scenario]) -> SessionPlan[Turn]:
        plan = draw_session(scenarios, self._model.corpus)
        if self._bench.on_gpu:
            return plan
        return replace(plan, warm_up=[_cut(turn) for turn in plan.warm_up if turn.number == 0])


def _cut(turn: Turn) -> Turn:
    prompts = [
        replace(prompt, tokens=prompt.tokens[-CPU_WARM_UP_PROMPT_TOKENS:])
        for prompt in turn.prompts
    ]
    return replace(turn, prompts=prompts).shortened(CPU_WARM_UP_OUTPUT_TOKENS)
