"""Times two sides on one model, and has the reference replay what they wrote."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from msgspec import structs

from mlx_referee.compare.checks import names
from mlx_referee.compare.checks.case import SideReading
from mlx_referee.compare.checks.verdicts import Crash, JudgedCase, SideResult
from mlx_referee.compare.conclusion import failing_findings
from mlx_referee.compare.first_look import Look, look_at_both
from mlx_referee.compare.plan import MOST_ROUNDS, Work, filling_its_time, make_plan
from mlx_referee.compare.replay_checks import check_fidelity
from mlx_referee.compare.testbed import ModelBench
from mlx_referee.compare.trouble import trouble_of
from mlx_referee.completions import Declined
from mlx_referee.errors import RunError
from mlx_referee.formats.comparison import OVERALL, Check, CheckFinding, ModelRecord
from mlx_referee.formats.scenarios import Scenario, ScenarioKind
from mlx_referee.formats.types import Side
from mlx_referee.isolation.caps import usable_cores
from mlx_referee.measure.driver import SessionPlan, new_noise_seed
from mlx_referee.measure.drivers.shared_noise.driver import SharedNoise
from mlx_referee.measure.engine import Contenders
from mlx_referee.measure.reference import as_reference
from mlx_referee.measure.scenarios.prompts import Drawer, draw_session
from mlx_referee.measure.scenarios.turns import Turn
from mlx_referee.measure.sessions import SessionSettings, time_sessions
from mlx_referee.measure.untimed import run_both_untimed, untimed_work

GPU_SETTLE_SECONDS = 20.0
CPU_WARM_UP_PROMPT_TOKENS = 12
CPU_WARM_UP_OUTPUT_TOKENS = 3
"""On a CPU, the warm-up is cut to the least that compiles the kernels."""

_CHECK_OF: dict[ScenarioKind, str] = {
    "chat": names.DECODE,
    "edit": names.DECODE,
    "long": names.LONG_PROMPT,
    "batch": names.BATCH,
    "turns": names.PREFIX,
}
_UNDER_ALL = (names.PLAIN_PASS, names.DECODE)
_NO_YARDSTICK = "The checks found a fault or a change here, so BASE is no yardstick for HEAD."


def time_model(
    model: ModelBench,
    engines: Contenders,
    work: Work,
    record: ModelRecord,
    judged: Sequence[JudgedCase],
) -> ModelRecord:
    """If the record is not to be `timed`, the sides generate only to be replayed."""
    bench = model.bench
    driver = SharedNoise(bench, reference=as_reference(engines.baseline))
    try:
        corpus = None if work.quick or not record.timed else model.corpus
        looks = look_at_both(driver, engines, corpus, together=model.fits_twice())
    except (RunError, OSError) as error:
        return structs.replace(record, trouble=trouble_of(error, "load"))
    lacks = {side: {*look.lacks, *_crashes_in(judged, side)} for side, look in looks.items()}
    plan = make_plan(work, bench.on_gpu, bench.max_tokens, lacks)
    if record.timed:
        record = structs.replace(record, scenarios=tuple(plan.asked))
    if work.share_an_engine:
        record = _with_lost_scenarios(record, looks)
    scenarios = [each for each in plan.scenarios if work.only is None or each.name in work.only]
    if pace := looks["baseline"].pace:
        scenarios = [filling_its_time(each, pace) for each in scenarios]
    replayed = {each.name for each in scenarios if _base_is_a_yardstick(judged, each, bench.on_gpu)}
    try:
        return _ModelRun(model, driver, engines, work).run(record, scenarios, replayed)
    except (RunError, OSError) as error:  # no session counts that the replay has not checked
        return structs.replace(record, trouble=trouble_of(error, "run"))


def _with_lost_scenarios(record: ModelRecord, looks: Mapping[Side, Look]) -> ModelRecord:
    """Fail what only HEAD's runtime says that it lacks, unless a check has failed it already."""
    lost = set(looks["candidate"].lacks) - set(looks["baseline"].lacks)
    failing = {finding.check for finding in failing_findings(record)}
    findings = [
        CheckFinding(
            check=check,
            verdict="changed",
            cases=1,
            request=f"The scenario {kind}",
            base="does it",
            head="cannot do it",
        )
        for kind, check in _CHECK_OF.items()
        if kind in lost and check not in failing
    ]
    return structs.replace(record, findings=(*findings, *record.findings))


def base_cannot_generate(judged: Sequence[JudgedCase]) -> bool:
    return "chat" in _crashes_in(judged, "baseline")


def _crashes_in(judged: Sequence[JudgedCase], side: Side) -> list[ScenarioKind]:
    """Name the kinds of scenario whose simplest case a side could not do.

    Left in, one of them would cost all the others their timings.
    """
    simplest: dict[str, SideResult] = {}
    for each in judged:  # the model's own cases come before its miniature's
        simplest.setdefault(each.case.check, each.base if side == "baseline" else each.head)
    crashed = {
        check
        for check, result in simplest.items()
        if isinstance(result, Crash) or (isinstance(result, Declined) and result.raised)
    }
    return [kind for kind, check in _CHECK_OF.items() if crashed & {check, names.DECODE}]


def _base_is_a_yardstick(judged: Sequence[JudgedCase], scenario: Scenario, on_gpu: bool) -> bool:
    """It is not where either side is wrong, since the replay holds HEAD to BASE's own errors."""
    checks = {*_UNDER_ALL, _CHECK_OF[scenario.work], *([names.OWN_TYPE] if on_gpu else [])}
    results = [
        result for each in judged if each.case.check in checks for result in (each.base, each.head)
    ]
    return not any(isinstance(each, SideReading) and each.right is False for each in results)


class _ModelRun:
    """Has both sides generate, timed or not, and then replays what they wrote."""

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
        self, record: ModelRecord, scenarios: Sequence[Scenario], replayed: Collection[str]
    ) -> ModelRecord:
        if record.timed and scenarios:
            record = self._with_sessions(record, scenarios)
        elif replayed:
            wanted = [each for each in scenarios if each.name in replayed]
            self._generate_untimed(wanted * self._work.sessions)
        unchecked = [each.name for each in scenarios if each.name not in replayed]
        checks = []
        if replayed:
            checks = check_fidelity(self._driver, self._replay.errors(), replayed)
        elif scenarios:
            unchecked.append(OVERALL)
        checks += [Check(name=name, outcome="skipped", reason=_NO_YARDSTICK) for name in unchecked]
        return structs.replace(record, checks=tuple(checks))

    def _generate_untimed(self, scenarios: Sequence[Scenario]) -> None:
        turns = Drawer(self._model.corpus).draw_each(scenarios)
        plan = SessionPlan(tasks=turns, noise_seed=new_noise_seed())
        together = self._model.fits_twice()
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
            schedule="interleaved" if self._model.fits_twice() else "exclusive",
            settle_seconds=GPU_SETTLE_SECONDS if self._bench.on_gpu else 0,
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
