"""`referee compare`: prepare both sides, measure each model, bisect if asked, and report."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic
from typing import Any

from msgspec import structs

from mlx_referee.compare import bisection
from mlx_referee.compare.checks.findings import skipped
from mlx_referee.compare.checks.names import ARCHITECTURES
from mlx_referee.compare.command_line import with_commands
from mlx_referee.compare.conclusion import conclude, weight_of_rows
from mlx_referee.compare.copies import LeftOut
from mlx_referee.compare.environments import (
    NamedEngine,
    Recipe,
    engine_imports,
    engine_places,
    prepare_reference,
    read_engine,
)
from mlx_referee.compare.interruption import InterruptedComparison, InterruptedModel
from mlx_referee.compare.measurement import measure_model
from mlx_referee.compare.miniatures import NoMiniatureError
from mlx_referee.compare.model_queue import ModelQueue
from mlx_referee.compare.named_models import NamedModel, names_miniatures, one_line
from mlx_referee.compare.option_files import LinkedOptions, link_options
from mlx_referee.compare.options import DEFAULT_ENGINE, CompareOptions
from mlx_referee.compare.plan import Work
from mlx_referee.compare.servers.engines import ServerEngine, server_of_program, shipped_server
from mlx_referee.compare.servers.preparing import prepare_any_side
from mlx_referee.compare.servers.refusals import refuse_for_servers, refuse_wrong_formats
from mlx_referee.compare.setup_refusals import refuse_impossible_setup
from mlx_referee.compare.side_options import OptionValues, as_words
from mlx_referee.compare.sides import (
    Installed,
    Program,
    Ref,
    Source,
    Url,
    read_server_source,
    read_source,
)
from mlx_referee.compare.testbed import ModelBench, Testbed
from mlx_referee.compare.trouble import trouble_of
from mlx_referee.errors import RunError, UsageError
from mlx_referee.formats.comparison import Bisection, ComparedSide, Comparison, ModelRecord, Trouble
from mlx_referee.formats.types import COMPARED_SIDES, Side, now
from mlx_referee.interrupts import Interrupted
from mlx_referee.measure.engine import Contenders, Engine
from mlx_referee.progress import Progress
from mlx_referee.storage.cache import temporary_folder


@dataclass(frozen=True)
class Sides:
    base: Recipe
    head: Recipe
    reference: Path | str | None
    commits: Sequence[str]
    """Those that a bisection would search."""


@dataclass(frozen=True)
class _Prepared:
    engines: Contenders
    reference: Engine | None

    @property
    def builders(self) -> list[Engine]:
        """Those that can make a miniature. It is of use only if both sides can load one."""
        if self.engines.has_a_server or not self.engines.are_shipped:
            return []
        sides = [self.engines.baseline, self.engines.candidate]
        return [engine for engine in (*sides, self.reference) if engine and engine.shipped]

    def with_options(self, of_base: LinkedOptions, of_head: LinkedOptions) -> "_Prepared":
        base = of_base.given_to(self.engines.baseline)
        head = of_head.given_to(self.engines.candidate)
        return replace(self, engines=Contenders(baseline=base, candidate=head))


def read_sides(options: CompareOptions, progress: Progress) -> Sides:
    """Find out what is to be compared. This is quick, and changes nothing."""
    base_server = read_server_source(options.base, "BASE")
    head_server = read_server_source(options.head, "HEAD")
    base_engine = _engine_for(base_server, options.engine, "--engine")
    head_engine = _engine_for(head_server, options.head_engine or options.engine, "--head-engine")
    reference = _read_reference(options.reference, (base_engine, head_engine))
    if not (isinstance(base_engine, str) and isinstance(head_engine, str)):
        _refuse_miniatures(options.models)
    refuse_impossible_setup(options, base_engine, head_engine)
    base: Source = Installed()
    head: Source = Installed()
    if options.base is not None and options.head is not None:
        repo = options.repo
        base = base_server or read_source(options.base, "BASE", repo, engine_imports(base_engine))
        head = head_server or read_source(options.head, "HEAD", repo, engine_imports(head_engine))
    if isinstance(head, Ref) and _has_uncommitted_edits(head):
        progress.warn("Your uncommitted edits are left out. To include them, give . as HEAD.")
    sides = Sides(
        base=Recipe("baseline", base, base_engine, engine_places(base_engine, (base, head))),
        head=Recipe("candidate", head, head_engine, engine_places(head_engine, (base, head))),
        reference=reference,
        commits=bisection.commits_between(base, head) if options.bisect else [],
    )
    refuse_for_servers(options, sides.base, sides.head)
    return sides


def _engine_for(server: Program | Url | None, given: str, flag: str) -> NamedEngine:
    """A program or a URL needs no --engine, since the default cannot be meant for it."""
    engine = read_engine(given, flag)
    if server is None or isinstance(engine, ServerEngine):
        return engine
    if engine != DEFAULT_ENGINE:
        raise UsageError(f"{flag} {given}: is no server, and that side is one. Leave it out.")
    if isinstance(server, Program):
        return server_of_program(server.path)
    return shipped_server("openai")


def _read_reference(given: str | None, sides: Sequence[NamedEngine]) -> Path | str | None:
    reference = read_engine(given, "--reference") if given else None
    if isinstance(reference, ServerEngine):
        raise UsageError("--reference must give all its logits, so it cannot be a server.")
    if reference in sides:
        raise UsageError("--reference must be a third engine, since a side cannot judge itself.")
    return reference


def compare(sides: Sides, options: CompareOptions, progress: Progress) -> Comparison:
    """At a signal, raises InterruptedComparison if there is anything to report."""
    began = monotonic()
    share_an_engine = sides.base.engine == sides.head.engine
    share_code = options.base is None and share_an_engine
    head_engine = options.head_engine or options.engine
    comparison = Comparison(
        created=now(),
        base=_described(sides.base, options.engine, options.base_options),
        head=_described(sides.head, head_engine, options.head_options),
        limits_speed=options.limits_speed,
        max_kl=options.max_kl,
        max_slowdown=options.max_slowdown,
        quick=options.work.quick,
        precision=options.work.stop.precision,
        time_limit_seconds=options.work.stop.seconds,
        command=options.command,
        accept_change=options.accept_change,
        self_check=share_code and not options.has_a_setup,
    )

    def concluded(**found: Any) -> Comparison:
        seconds = round(monotonic() - began, 1)
        return conclude(structs.replace(comparison, seconds=seconds, **found))

    testbed = Testbed(options, progress, sides.base, sides.head)
    refuse_wrong_formats(sides.base, testbed.models, sides.reference)
    refuse_wrong_formats(sides.head, testbed.head_models or testbed.models)
    left_out = {side: LeftOut() for side in COMPARED_SIDES}
    with temporary_folder() as folder:
        try:
            of_base, of_head = (
                link_options(each, folder, progress, with_code=options.trust_remote_code)
                for each in (options.base_options, options.head_options)
            )
            drafters = [each.drafter for each in (of_base, of_head) if each.drafter]
            testbed.add_checkpoints(drafters, folder)
            prepared = _prepare(sides, folder, progress, left_out).with_options(of_base, of_head)
        except (RunError, OSError) as error:
            trouble = trouble_of(error, "build")
            _refuse_if_left_out(trouble, left_out)
            return concluded(trouble=trouble)

        work = replace(
            options.work,
            is_self_check=comparison.self_check,
            share_an_engine=share_an_engine,
            shares_code=share_code,
        )
        if share_code and options.has_a_setup and work.checks is None:
            work = replace(work, checks_the_engine=False)
        models = ModelQueue(testbed.models, options.models, prepared.engines)
        records: list[ModelRecord] = []
        try:
            _measure_all(models, testbed, prepared, replace(options, work=work), into=records)
        except Interrupted as cause:
            if not records:
                raise
            so_far = concluded(models=tuple(records), interrupted=True)
            raise InterruptedComparison(cause, so_far) from None
        for record in records:
            _refuse_if_left_out(record.trouble, left_out)
        comparison = concluded(models=tuple(records))
        if not options.bisect:
            return comparison
        symptom = bisection.symptom_of(comparison, work)
        if symptom is None:
            progress.note(
                "There is nothing to bisect: HEAD was not shown to be slower or different."
            )
            return comparison
        model = next(each for each in models.all if each.name == symptom.model)
        try:
            with testbed.open(model, prepared.builders) as bench:
                return concluded(bisection=_bisect(symptom, sides, bench, prepared))
        except Interrupted as cause:  # the verdict itself is whole
            raise InterruptedComparison(cause, comparison) from None


def _refuse_miniatures(models: Sequence[str]) -> None:
    for model in models:
        if names_miniatures(model):
            raise UsageError(
                f"--model {model}: only mlx-lm and transformers have miniatures. For an engine of"
                " your own, name a real model."
            )


def _prepare(
    sides: Sides, folder: Path, progress: Progress, left_out: Mapping[Side, LeftOut]
) -> _Prepared:
    base = prepare_any_side(sides.base, folder / "baseline", progress, left_out["baseline"])
    head = prepare_any_side(sides.head, folder / "candidate", progress, left_out["candidate"])
    reference = None
    if sides.reference:
        reference = prepare_reference(sides.reference, base, folder / "reference", progress)
    return _Prepared(Contenders(baseline=base, candidate=head), reference)


def _measure_all(
    models: ModelQueue,
    testbed: Testbed,
    prepared: _Prepared,
    options: CompareOptions,
    *,
    into: list[ModelRecord],
) -> None:
    """Add each model's record as it is made, so that a signal loses none of them."""
    work = options.work
    timed_models = sum(work.times(model.is_miniature) for model in models.all)
    timed_models *= max(len(testbed.conversions), 1)
    other_weight = max(timed_models - 1, 0) * weight_of_rows(work.scenario_count)
    work = replace(work, stop=replace(work.stop, other_weight=other_weight))
    for model in models.all:
        try:
            for record in _measure(model, testbed, prepared, work):
                into.append(with_commands(record, model.given, options))
        except NoMiniatureError as error:
            models.leave_out(model, str(error))
            continue
        except InterruptedModel as interruption:
            into.append(with_commands(interruption.record, model.given, options))
            raise
        if record.findings and model.model_type:  # only such a one has tried every tool format
            work = replace(work, has_stand_ins=False)
    if models.left_out and into:
        finding = skipped(ARCHITECTURES, f"the change also touches {', '.join(models.left_out)}")
        into[-1] = structs.replace(into[-1], findings=(*into[-1].findings, finding))


def _measure(
    model: NamedModel, testbed: Testbed, prepared: _Prepared, work: Work
) -> Iterator[ModelRecord]:
    """Yield the model's record, or one for each of its conversions."""
    builders = prepared.builders if work.checks_the_engine or model.is_miniature else []
    with ExitStack() as stack:
        try:
            opened = stack.enter_context(testbed.open(model, builders))
        except (RunError, OSError) as error:
            yield structs.replace(testbed.record_of(model), trouble=trouble_of(error, "load"))
            return
        for bench in [opened.for_conversion(each) for each in testbed.conversions] or [opened]:
            try:
                yield measure_model(bench, prepared.engines, prepared.reference, work)
            except (RunError, OSError) as error:
                yield structs.replace(bench.record, trouble=trouble_of(error, "load"))


def _has_uncommitted_edits(ref: Ref) -> bool:
    """Say whether this is the commit that is checked out, and its files have been changed."""
    if ref.commit != ref.repository.resolve("HEAD"):
        return False
    return bool(ref.repository.ask("status", "--porcelain", "--untracked-files=no"))


def _refuse_if_left_out(trouble: Trouble | None, left_out: Mapping[Side, LeftOut]) -> None:
    if trouble and trouble.side:
        left_out[trouble.side].refuse_if_missed(COMPARED_SIDES[trouble.side], trouble.detail)


def _described(recipe: Recipe, engine: str, options: OptionValues) -> ComparedSide:
    source = recipe.source
    if isinstance(recipe.engine, ServerEngine):
        engine = recipe.engine.name
    return ComparedSide(
        given=one_line(source.given),
        commit=source.commit if isinstance(source, Ref) else None,
        engine=one_line(engine),
        options=tuple(map(one_line, as_words(options))),
    )


def _bisect(
    symptom: bisection.Symptom, sides: Sides, model: ModelBench, prepared: _Prepared
) -> Bisection:
    head = sides.head.source
    assert isinstance(head, Ref)
    progress = model.bench.progress

    def measure_commit(commit: str, work: Work) -> ModelRecord | None:
        recipe = replace(sides.head, source=replace(head, commit=commit))
        try:
            with temporary_folder() as folder:
                engine = prepare_any_side(recipe, folder / "candidate", progress, LeftOut())
                engine = LinkedOptions(prepared.engines.candidate.options).given_to(engine)
                engines = replace(prepared.engines, candidate=engine)
                return measure_model(model, engines, prepared.reference, work)
        except (RunError, OSError) as error:
            return structs.replace(model.record, trouble=trouble_of(error, "build"))
        except UsageError:
            return None

    return bisection.bisect(head, sides.commits, symptom, measure=measure_commit, progress=progress)
