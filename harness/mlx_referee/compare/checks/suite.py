"""Checks two prepared sides on one model: loads them, chooses the cases, and gives the findings."""

import shutil
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import mkdtemp

from mlx_referee.compare.checks import budget, names
from mlx_referee.compare.checks.behaviour.cases import behaviour_cases
from mlx_referee.compare.checks.checked_side import CheckedSide, CheckedSides, CheckSubject
from mlx_referee.compare.checks.examination import Examination, attempt, on_both
from mlx_referee.compare.checks.findings import findings_from, skipped
from mlx_referee.compare.checks.model_cases import AnyCase, ModelCases, eviction_cases
from mlx_referee.compare.checks.model_shape import read_shape
from mlx_referee.compare.checks.own_sampler import OwnSamplerCase
from mlx_referee.compare.checks.penalties import penalty_cases
from mlx_referee.compare.checks.samplers import sampler_cases
from mlx_referee.compare.checks.stand_ins import WIDTH
from mlx_referee.compare.checks.token_table import write_token_table
from mlx_referee.compare.checks.verdicts import Crash, JudgedCase
from mlx_referee.compare.plan import Work
from mlx_referee.compare.testbed import ModelBench
from mlx_referee.compare.trouble import refuse_untrusted_code
from mlx_referee.completions import EngineTraits
from mlx_referee.errors import Code, RunError
from mlx_referee.formats.comparison import CheckFinding, CheckVerdict
from mlx_referee.formats.types import Side
from mlx_referee.isolation.caps import usable_cores
from mlx_referee.measure.engine import Contenders, Engine
from mlx_referee.measure.origin import Import
from mlx_referee.measure.reference import refuse_unless_float32

THE_MODEL = CheckSubject("the model", None)
_USUAL_PREFILL_STEP = 2048


@dataclass(frozen=True)
class CheckedModel:
    judged: Sequence[JudgedCase]
    findings: Sequence[CheckFinding]
    imports: dict[Side, list[Import]]


class ModelChecks:
    """`load` raises RunError for a side that cannot load the model. Then call `run`."""

    def __init__(
        self, model: ModelBench, sides: CheckedSides, engines: Contenders, work: Work
    ) -> None:
        self._model = model
        self._sides = sides
        self._work = work
        self._are_shipped = bool(engines.baseline.shipped and engines.candidate.shipped)
        self._missing: list[CheckFinding] = []
        self._cases: list[AnyCase] = []
        title = "the miniature" if model.named.is_miniature else "its miniature"
        miniature = model.miniature
        self._miniature = CheckSubject(title, miniature.small) if miniature else None
        self._own_tokenizer = None if model.named.is_miniature else THE_MODEL
        if miniature and miniature.with_own_tokenizer:
            self._own_tokenizer = CheckSubject(
                "the model's tokenizer", miniature.with_own_tokenizer
            )

    def load(self, stand_ins: Path) -> None:
        """Meanwhile, work out our own answers for the checks of text."""
        model = self._model
        model.bench.progress.stage("Loading both sides")
        with ThreadPoolExecutor(1) as pool:
            of_text = None
            if self._are_shipped and self._is_asked(*names.TEXT_CHECKS):
                of_text = pool.submit(behaviour_cases, model.bench, stand_ins, self._own_tokenizer)
            on_the_model = [] if model.named.is_miniature else self._load_the_model()
            on_the_miniature = self._load_the_miniature()
            cases = [*self._affordable(on_the_model, on_the_miniature), *on_the_miniature]
            cases += self._on_stand_ins(stand_ins)
            cases += self._with_a_tokenizer_that_loads(of_text.result()) if of_text else []
        self._cases = [case for case in cases if self._is_asked(case.check)]

    def run(self) -> CheckedModel:
        examination = Examination(self._sides, self._shrunk_verdicts(), self._model.bench.progress)
        judged = examination.judge_all(self._cases)
        findings = findings_from(judged, self._sides, examination.smallest)
        checked = {finding.check for finding in findings}
        unchecked = [
            skipped(name, self._why_not(name)) for name in names.CHECKS if name not in checked
        ]
        if left_out := self._model.named.left_out:
            touched = f"the change also touches {', '.join(left_out)}"
            self._missing.append(skipped(names.ARCHITECTURES, touched))
        imports: dict[Side, list[Import]] = {
            "baseline": self._sides.base.imports,
            "candidate": self._sides.head.imports,
        }
        return CheckedModel(judged, [*findings, *unchecked, *self._missing], imports)

    def _is_asked(self, *checks: str) -> bool:
        return self._work.checks is None or not set(checks).isdisjoint(self._work.checks)

    def _shrunk_verdicts(self) -> Collection[CheckVerdict]:
        if self._sides.head is self._sides.base:
            return ["already broken"]
        return ["failed", "changed"] if self._work.shrinks else []

    def _load_the_model(self) -> list[AnyCase]:
        base, head = on_both(self._sides, lambda side: attempt(lambda: side.traits(THE_MODEL)))
        for result, code in ((base, Code.BASELINE_FAILED), (head, Code.CRASHED)):
            if isinstance(result, Crash):
                refuse_untrusted_code(result.detail)
                raise RunError(code, result.detail)
        assert isinstance(base, EngineTraits)
        assert isinstance(head, EngineTraits)
        if base.float_type:
            refuse_unless_float32(base.float_type)
        if head.float_type not in ("float32", ""):
            self._sides.head.decline(None, f"it computes in {head.float_type}, and not in float32")
        self._load_the_reference(THE_MODEL)
        return self._cases_on(THE_MODEL, [base, head])

    def _load_the_miniature(self) -> list[AnyCase]:
        subject = self._miniature
        if subject is None:
            if self._are_shipped:
                self._missing.append(skipped(names.MINIATURE, self._model.why_no_miniature))
            return []
        base, head = on_both(self._sides, lambda side: attempt(lambda: side.traits(subject)))
        is_named = self._model.named.is_miniature
        if isinstance(base, Crash) and isinstance(head, Crash):
            if is_named:
                raise RunError(Code.BASELINE_FAILED, base.detail)
            self._missing.append(skipped(names.MINIATURE, "neither side loads it"))
            self._miniature = None
            return []
        if isinstance(head, Crash) and is_named:
            raise RunError(Code.CRASHED, head.detail)
        if isinstance(base, Crash):  # the architecture is new
            for each in (subject, self._own_tokenizer):
                if each and each.folder:
                    self._sides.base.decline(each.folder, "it cannot load this model")
        self._load_the_reference(subject)
        return self._cases_on(
            subject, [each for each in (base, head) if isinstance(each, EngineTraits)]
        )

    def _load_the_reference(self, subject: CheckSubject) -> None:
        reference = self._sides.reference
        if reference is None or not self._is_asked(names.PLAIN_PASS):
            return
        result = attempt(lambda: reference.traits(subject))
        if isinstance(result, EngineTraits):
            refuse_unless_float32(result.float_type)
        elif isinstance(result, Crash):
            reference.decline(subject.folder, "it cannot load this model")
            cause = result.detail.strip().rpartition("\n")[2]
            self._missing.append(
                skipped(names.REFERENCE, f"it cannot load {subject.title}: {cause}")
            )

    def _cases_on(self, subject: CheckSubject, traits: Sequence[EngineTraits]) -> list[AnyCase]:
        bench = self._model.bench
        shape = read_shape(subject.folder or bench.model_folder)
        if not self._are_shipped:  # a runtime.py has been promised no longer a request
            shape = replace(shape, context=bench.max_tokens)
        prefill_step = max(each.prefill_step or _USUAL_PREFILL_STEP for each in traits)
        return ModelCases(subject, shape, prefill_step, self._work.seed).all()

    def _affordable(self, cases: list[AnyCase], on_the_miniature: list[AnyCase]) -> list[AnyCase]:
        bench = self._model.bench
        layers = bench.model_setting("num_hidden_layers", "n_layer") or 1
        heads = bench.model_setting("num_attention_heads", "n_head") or 1
        costs = budget.CaseCosts(
            size=self._model.size, heads=layers * heads, on_cpu=not bench.on_gpu
        )
        if not self._are_shipped:
            cases = [case for case in cases if case.check in names.OF_A_RUNTIME]
        seconds = budget.SECONDS_BESIDE_A_MINIATURE if on_the_miniature else budget.SECONDS_ALONE
        chosen = budget.within(seconds, cases, costs)
        if not on_the_miniature:
            for check in dict.fromkeys(case.check for case in cases if case not in chosen):
                if self._is_asked(check):
                    self._missing.append(skipped(check, "cases that would take too long here"))
        return chosen

    def _on_stand_ins(self, folder: Path) -> list[AnyCase]:
        if not self._are_shipped:
            return [OwnSamplerCase(check=names.SAMPLER, subject=THE_MODEL)]
        stand_in = write_token_table(folder / "token-table")
        seed = self._work.seed
        return [
            *sampler_cases(stand_in),
            *penalty_cases(stand_in, seed),
            *eviction_cases(stand_in, WIDTH, seed),
        ]

    def _with_a_tokenizer_that_loads(self, cases: list[AnyCase]) -> list[AnyCase]:
        """If no side loads the miniature, the model's tokenizer has nothing to run on."""
        if self._miniature or self._own_tokenizer is THE_MODEL:
            return cases
        return [case for case in cases if case.subject != self._own_tokenizer]

    def _why_not(self, check: str) -> str:
        if not self._is_asked(check):
            return "not asked for"
        if not self._are_shipped and check not in names.OF_A_RUNTIME:
            return "a runtime.py has no member for it"
        if check == names.OWN_TYPE:
            return "the model is stored in float32, or is too slow here in 16 bits"
        return "the model cannot hold its requests, or they would take too long here"


@contextmanager
def open_checks(
    model: ModelBench, engines: Contenders, reference: Engine | None, work: Work
) -> Iterator[ModelChecks]:
    """Load both sides. Raises RunError for one that cannot load the model."""
    together = model.fits_twice(in_float32=True)
    bench = model.bench.for_two_at_once(usable_cores()) if together else model.bench
    with ExitStack() as stack:

        def open_side(engine: Engine) -> CheckedSide:
            side = CheckedSide(bench, engine, model.workshop, work.seed)
            return stack.enter_context(closing(side))

        stand_ins = Path(mkdtemp(dir=model.workshop))
        stack.callback(shutil.rmtree, stand_ins, ignore_errors=True)
        base = open_side(engines.baseline)
        sides = CheckedSides(
            base=base,
            head=base if work.is_self_check else open_side(engines.candidate),
            reference=open_side(reference) if reference else None,
            share_an_engine=work.share_an_engine,
            fit_together=together,
        )
        checks = ModelChecks(model, sides, engines, work)
        checks.load(stand_ins)
        yield checks
