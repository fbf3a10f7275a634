"""Checks two prepared sides on one model: loads them, chooses the cases, and gives the findings."""

import shutil
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp

from mlx_referee.compare.checks import budget, names
from mlx_referee.compare.checks.behaviour.cases import behaviour_cases
from mlx_referee.compare.checks.checked_side import (
    THE_MODEL,
    CheckedSide,
    CheckedSides,
    CheckSubject,
    LaneTerms,
)
from mlx_referee.compare.checks.examination import Examination
from mlx_referee.compare.checks.findings import findings_from, skipped
from mlx_referee.compare.checks.finite import FiniteCase
from mlx_referee.compare.checks.graded_cases import mark_graded
from mlx_referee.compare.checks.loading import SubjectLoader
from mlx_referee.compare.checks.model_cases import AnyCase, ModelCases, eviction_cases
from mlx_referee.compare.checks.model_shape import ModelShape, read_shape
from mlx_referee.compare.checks.option_cases import option_cases
from mlx_referee.compare.checks.own_sampler import OwnSamplerCase
from mlx_referee.compare.checks.penalties import penalty_cases
from mlx_referee.compare.checks.samplers import sampler_cases
from mlx_referee.compare.checks.stand_ins import WIDTH
from mlx_referee.compare.checks.token_table import write_token_table
from mlx_referee.compare.checks.verdicts import JudgedCase
from mlx_referee.compare.layers.search import search_layers
from mlx_referee.compare.option_trials import OptionTrials, draft_prompts, try_options
from mlx_referee.compare.plan import Work
from mlx_referee.compare.side_options import exact_options, lossy_options, telling_length
from mlx_referee.compare.testbed import ModelBench
from mlx_referee.completions import ADAPTER, EngineTraits, speculates
from mlx_referee.errors import Code, RunError, UsageError
from mlx_referee.formats.comparison import CheckDepth, CheckFinding, CheckVerdict
from mlx_referee.formats.divergence import LayerSearch
from mlx_referee.formats.types import Side
from mlx_referee.isolation.caps import usable_cores
from mlx_referee.measure.engine import Contenders, Engine, blaming
from mlx_referee.measure.origin import Import

_USUAL_PREFILL_STEP = 2048
_TRIAL_TOKENS = 300
_TRIAL_SECONDS = 30
_ROOM_FOR_A_REPLY = 32


@dataclass(frozen=True, kw_only=True)
class CheckedModel:
    judged: Sequence[JudgedCase]
    findings: Sequence[CheckFinding]
    imports: dict[Side, list[Import]]
    is_new: bool
    """Whether only HEAD can load it."""
    option_trials: OptionTrials
    layer_search: LayerSearch | None = None
    checked_by: CheckDepth = "logits"


class ModelChecks:
    """`load` raises RunError for a side that cannot load the model. Then call `run`."""

    def __init__(
        self, model: ModelBench, sides: CheckedSides, engines: Contenders, work: Work, folder: Path
    ) -> None:
        """`folder` is for the stand-ins."""
        self._model = model
        self._sides = sides
        self._work = work
        self._folder = folder
        self._engines = engines
        self._are_shipped = engines.are_shipped
        self._stand_in = write_token_table(folder / "token-table") if self._are_shipped else None
        self._loader = SubjectLoader(sides, self._stand_in)
        self._missing = self._loader.missing
        self._cases: list[AnyCase] = []
        self._named = THE_MODEL
        if model.named.is_miniature and model.miniature:
            self._named = CheckSubject("the miniature", model.miniature.small)

    @contextmanager
    def starting_lanes(self) -> Iterator[None]:
        """Start the workers of all the lanes at once, if all are sure to be needed."""
        runs_all = self._work.checks is None and self._work.checks_the_engine
        with ExitStack() as stack:
            if self._stand_in and runs_all:
                lanes = self._sides.lanes
                first = THE_MODEL if self._named is THE_MODEL else self._stand_in
                subjects = [first] * (lanes.workers - lanes.small - 1)
                subjects += [self._stand_in] * lanes.small
                for side in dict.fromkeys((self._sides.base, self._sides.head)):
                    stack.enter_context(side.starting_twins(subjects))
            yield

    def load(self) -> None:
        """Meanwhile, work out our own answers for the checks of text."""
        bench = self._model.bench
        bench.progress.stage("Loading both sides")
        own_tokenizer = THE_MODEL if self._named is THE_MODEL else self._with_own_tokenizer()
        with ThreadPoolExecutor(1) as pool:
            of_text = None
            has_a_tokenizer_to_try = own_tokenizer or self._work.has_stand_ins
            if self._are_shipped and has_a_tokenizer_to_try and self._is_asked(*names.TEXT_CHECKS):
                of_text = pool.submit(
                    behaviour_cases,
                    bench,
                    self._folder,
                    own_tokenizer,
                    every_format=not own_tokenizer,
                )
            cases = self._on_the_model() + self._on_the_quantised_miniature() + self._on_stand_ins()
            own_tokenizer = self._with_own_tokenizer()  # only now is the miniature sure to be made
            cases += _moved_to(own_tokenizer or THE_MODEL, of_text.result() if of_text else [])
        if (
            of_text
            and own_tokenizer
            and own_tokenizer.folder
            and not self._loader.try_too(own_tokenizer)
        ):
            cases = [case for case in cases if case.subject != own_tokenizer]
        if not self._work.has_stand_ins:
            cases = [case for case in cases if not case.subject.is_stand_in]
        self._cases = [case for case in cases if self._is_asked(case.check)]
        self._cases += self._of_the_conversion() + self._of_the_options()

    def run(self) -> CheckedModel:
        option_trials = self._try_options()  # first, since they may turn out to be a mistake
        examination = Examination(self._sides, self._shrunk_verdicts(), self._model.bench.progress)
        judged = examination.judge_all(self._cases)
        if self._work.shares_code:
            judged = list(map(_with_no_excuse_for_options, judged))
        judged = mark_graded(judged, self._named, share_weights=self._sides.share_weights)
        findings = findings_from(judged, self._sides, examination.smallest)
        checked = {finding.check for finding in findings}
        findings += [
            skipped(name, self._why_not(name)) for name in names.CHECKS if name not in checked
        ]
        layer_search = None
        if self._work.shrinks:  # a bisection wants only the verdict
            unexplained = [each for each in judged if not (each.is_graded and self._is_lossy)]
            layer_search = search_layers(unexplained, self._sides, self._model, self._are_shipped)
        return CheckedModel(
            layer_search=layer_search,
            option_trials=option_trials,
            judged=judged,
            findings=findings + self._missing,
            imports={"baseline": self._sides.base.imports, "candidate": self._sides.head.imports},
            is_new=self._named in self._loader.only_head_loads,
        )

    @property
    def _is_lossy(self) -> bool:
        """Say whether every layer is meant to differ, so that there is none to look for."""
        sizes = {self._model.size.bits, self._model.head_size.bits}
        adapters = {side.options.get(ADAPTER) for side in (self._sides.base, self._sides.head)}
        return (len(sizes) > 1 and min(sizes) < 16) or len(adapters) > 1

    def _try_options(self) -> OptionTrials:
        sides = self._sides
        if not (sides.base.options or sides.head.options):
            return OptionTrials()
        model = self._model
        model.bench.progress.stage("Trying the options")
        prompts = []
        if speculates(sides.base.options) or speculates(sides.head.options):
            prompts = draft_prompts(model.bench, model.graded_texts.prose, self._shape.context)
        length = self._prompt_length(_TRIAL_TOKENS)
        trials = OptionTrials()
        pairs = ((sides.base, self._engines.baseline), (sides.head, self._engines.candidate))
        for side, engine in pairs:
            if THE_MODEL in self._loader.only_head_loads and side is sides.base:
                continue
            if not sides.fit_together:
                (sides.head if side is sides.base else sides.base).close()
            try:
                with blaming(engine):
                    trials += try_options(
                        side, engine.side, length, self._shape.vocabulary, prompts
                    )
            except UsageError as error:
                is_like_base = side.options == sides.base.options and sides.share_weights
                if trials.uses and is_like_base and sides.share_an_engine:  # so HEAD has lost them
                    raise RunError(Code.CRASHED, str(error)) from None
                raise
        return trials

    def _of_the_conversion(self) -> list[AnyCase]:
        conversion = self._model.conversion
        if not (conversion and self._are_shipped and read_shape(conversion.folder).has_16_bits):
            return []
        if not any(case.check == names.OWN_TYPE for case in self._cases):
            self._missing.append(skipped(names.OWN_TYPE, "all but whether its logits are finite"))
        case = FiniteCase(
            check=names.OWN_TYPE,
            subject=THE_MODEL.in_its_own_type(),
            vocabulary=self._shape.vocabulary,
            seed=self._work.seed,
        )
        return [case]

    def _of_the_options(self) -> list[AnyCase]:
        if not any(exact_options(side.options) for side in (self._sides.base, self._sides.head)):
            return []
        if exact_options(self._sides.head.options) and lossy_options(self._sides.head.options):
            self._missing.append(skipped(names.OPTIONS, "exact and lossy ones at the same time"))
        cases = []
        for case in option_cases(self._shape, self._prompt_length(48), self._work.seed):
            if case.subject.float32 or self._costs().seconds(case) <= budget.SECONDS_ALONE:
                cases.append(case)
            else:
                self._missing.append(skipped(names.OPTIONS, "16 bits are too slow here"))
        return cases

    def _prompt_length(self, least: int) -> int:
        """Return one that brings the sides' options into play, if time and the model allow."""
        sides = (self._sides.base, self._sides.head)
        wanted = max(least, *(telling_length(side.options) + 8 for side in sides))
        affordable = max(self._costs().prefilled_in(_TRIAL_SECONDS), 48)
        return max(min(wanted, affordable, self._shape.context - _ROOM_FOR_A_REPLY), 1)

    @cached_property
    def _shape(self) -> ModelShape:
        """Of the user's model. A conversion may have less padding in its vocabulary."""
        shape = read_shape(self._model.bench.model_folder)
        if conversion := self._model.conversion:
            vocabulary = min(shape.vocabulary, read_shape(conversion.folder).vocabulary)
            return replace(shape, vocabulary=vocabulary)
        return shape

    def _costs(self) -> budget.CaseCosts:
        bench = self._model.bench
        layers = bench.model_setting("num_hidden_layers", "n_layer") or 1
        heads = bench.model_setting("num_attention_heads", "n_head") or 1
        slowest = min(self._model.size, self._model.head_size, key=lambda size: size.bits)
        return budget.CaseCosts(size=slowest, heads=layers * heads, on_cpu=not bench.on_gpu)

    def _is_asked(self, *checks: str) -> bool:
        """The replay of timed text has to know whether the plain pass has changed."""
        asked = self._work.checks if self._work.checks_the_engine else names.ESSENTIAL
        if asked and self._work.times(self._model.named.is_miniature):
            asked = [*asked, names.PLAIN_PASS]
        return asked is None or not set(checks).isdisjoint(asked)

    def _shrunk_verdicts(self) -> Collection[CheckVerdict]:
        if self._sides.head is self._sides.base:
            return ["already broken"]
        return ["failed", "changed"] if self._work.shrinks else []

    def _with_own_tokenizer(self) -> CheckSubject | None:
        miniature = self._model.miniature
        if miniature and miniature.with_own_tokenizer:
            return CheckSubject("the model's tokenizer", miniature.with_own_tokenizer)
        return THE_MODEL if self._named is THE_MODEL else None

    def _on_the_model(self) -> list[AnyCase]:
        """Give the cases of what the user named. A real model has its miniature's beside them."""
        cases = self._cases_on(self._named, self._loader.require(self._named))
        if not self._work.checks_the_engine:
            return budget.first_of_each(names.ESSENTIAL, cases)
        if self._named is not THE_MODEL:
            return cases
        on_the_miniature: list[AnyCase] = []
        if miniature := self._model.miniature:
            is_quantised = self._model.size.bits < 16
            subject = CheckSubject("its miniature", miniature.small, is_quantised=is_quantised)
            on_the_miniature = self._cases_on(subject, self._loader.try_too(subject))
        elif self._are_shipped:
            self._missing.append(skipped(names.MINIATURE, self._model.why_no_miniature))
        return self._affordable(cases, on_the_miniature) + on_the_miniature

    def _on_the_quantised_miniature(self) -> list[AnyCase]:
        """Most users load quantised weights. The first case of a few checks shows if they can."""
        miniature = self._model.miniature
        is_wanted = self._work.checks_the_engine and self._is_asked(*names.ESSENTIAL)
        if not (miniature and miniature.quantised and is_wanted):
            return []
        subject = CheckSubject("a 4-bit miniature", miniature.quantised, is_quantised=True)
        cases = self._cases_on(subject, self._loader.try_too(subject))
        return budget.first_of_each(names.ESSENTIAL, cases)

    def _cases_on(self, subject: CheckSubject, traits: Sequence[EngineTraits]) -> list[AnyCase]:
        """`traits` are those of the sides that loaded it."""
        if not traits:
            return []
        if self._is_asked(names.PLAIN_PASS):
            self._loader.load_on_the_reference(subject)
        bench = self._model.bench
        shape = read_shape(subject.folder) if subject.folder else self._shape
        if not self._are_shipped:  # a runtime.py has been promised no longer a request
            shape = replace(shape, context=bench.max_tokens)
        prefill_step = max(each.prefill_step or _USUAL_PREFILL_STEP for each in traits)
        return ModelCases(subject, shape, prefill_step, self._work.seed).all()

    def _affordable(self, cases: list[AnyCase], on_the_miniature: list[AnyCase]) -> list[AnyCase]:
        if not self._are_shipped:
            cases = [case for case in cases if case.check in names.OF_A_RUNTIME]
        seconds = budget.SECONDS_BESIDE_A_MINIATURE if on_the_miniature else budget.SECONDS_ALONE
        chosen = budget.within(seconds, cases, self._costs())
        if not on_the_miniature:
            for check in dict.fromkeys(case.check for case in cases if case not in chosen):
                if self._is_asked(check):
                    self._missing.append(skipped(check, "cases that would take too long here"))
        return chosen

    def _on_stand_ins(self) -> list[AnyCase]:
        stand_in = self._stand_in
        if stand_in is None:
            return [OwnSamplerCase(check=names.SAMPLER, subject=THE_MODEL)]
        seed = self._work.seed
        return [
            *sampler_cases(stand_in),
            *penalty_cases(stand_in, seed),
            *eviction_cases(stand_in, WIDTH, seed),
        ]

    def _why_not(self, check: str) -> str:
        if not self._is_asked(check):
            if not self._work.checks_the_engine:
                return "both sides have the same code; --check runs any of them"
            return "not asked for"
        if not self._are_shipped and check not in names.OF_A_RUNTIME:
            return "a runtime.py has no member for it"
        if check in names.OF_THE_ENGINE and not self._work.has_stand_ins:
            return "they do not depend on the model, and ran with an earlier one"
        if check == names.TOOL_CALLS:
            return "its template writes no calls; a miniature of a type tries every format"
        if check == names.OWN_TYPE:
            return "the model is stored in float32, or is too slow here in 16 bits"
        return "the model cannot hold its requests, or they would take too long here"


def _moved_to(subject: CheckSubject, cases: Sequence[AnyCase]) -> list[AnyCase]:
    """Have those that are on the user's model run on the `subject`."""
    return [replace(each, subject=subject) if each.subject is THE_MODEL else each for each in cases]


def _with_no_excuse_for_options(judged: JudgedCase) -> JudgedCase:
    """If both sides are what is installed, the options are all that was asked about."""
    is_broken = judged.case.check == names.OPTIONS and judged.verdict == "already broken"
    return replace(judged, verdict="failed") if is_broken else judged


@contextmanager
def open_checks(
    model: ModelBench, engines: Contenders, reference: Engine | None, work: Work
) -> Iterator[ModelChecks]:
    """Load both sides. Raises RunError for one that cannot load the model."""
    lanes = LaneTerms(workers=model.lanes, small=model.small_lanes, have_kernels=model.had_kernels)
    with open_sides(model, engines, reference, work, lanes) as sides, ExitStack() as stack:
        stand_ins = Path(mkdtemp(dir=model.workshop))
        stack.callback(shutil.rmtree, stand_ins, ignore_errors=True)
        checks = ModelChecks(model, sides, engines, work, stand_ins)
        stack.enter_context(checks.starting_lanes())
        checks.load()
        yield checks


@contextmanager
def open_sides(
    model: ModelBench, engines: Contenders, reference: Engine | None, work: Work, lanes: LaneTerms
) -> Iterator[CheckedSides]:
    """No worker starts until its side is asked something."""
    together = model.pairs_that_fit(in_float32=True) > 0
    bench = model.bench.on_all_cores()
    if together:
        bench = bench.for_two_at_once(usable_cores() // lanes.workers)
    with ExitStack() as stack:

        def open_side(engine: Engine) -> CheckedSide:
            side = CheckedSide(
                bench, engine, model.workshop, work.seed, holds_both_types=model.holds_both_types
            )
            return stack.enter_context(closing(side))

        base = open_side(engines.baseline)
        yield CheckedSides(
            base=base,
            head=base if work.is_self_check else open_side(engines.candidate),
            reference=open_side(reference) if reference else None,
            share_an_engine=work.share_an_engine,
            share_weights=model.conversion is None and _share_an_adapter(engines),
            fit_together=together,
            lanes=lanes,
        )


def _share_an_adapter(engines: Contenders) -> bool:
    return engines.baseline.options.get(ADAPTER) == engines.candidate.options.get(ADAPTER)
