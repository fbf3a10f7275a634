"""`referee compare`: prepare both sides, measure each model, bisect if asked, and report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from msgspec import structs

from mlx_referee.compare import bisection
from mlx_referee.compare.changed_architectures import changed_architectures
from mlx_referee.compare.checks.findings import skipped
from mlx_referee.compare.checks.names import MINIATURE
from mlx_referee.compare.command_line import with_commands
from mlx_referee.compare.conclusion import conclude, looks_too_slow
from mlx_referee.compare.copies import LeftOut
from mlx_referee.compare.environments import (
    Recipe,
    engine_imports,
    engine_places,
    import_path,
    prepare_reference,
    prepare_side,
    read_engine,
)
from mlx_referee.compare.measurement import measure_model
from mlx_referee.compare.miniatures import NoMiniatureError
from mlx_referee.compare.named_models import NamedModel, miniature_of_type, one_line
from mlx_referee.compare.options import CompareOptions
from mlx_referee.compare.plan import Work
from mlx_referee.compare.sides import Installed, Ref, Source, read_source
from mlx_referee.compare.testbed import ModelBench, Testbed
from mlx_referee.compare.trouble import trouble_of
from mlx_referee.errors import RunError, UsageError
from mlx_referee.formats.comparison import (
    CHANGED,
    MINIATURE_PREFIX,
    Bisection,
    ComparedSide,
    Comparison,
    ModelRecord,
    Trouble,
)
from mlx_referee.formats.types import COMPARED_SIDES, Side, now
from mlx_referee.measure.engine import Contenders, Engine
from mlx_referee.progress import Progress
from mlx_referee.storage.cache import temporary_folder

MOST_CHANGED = 8
"""How many architectures `--model changed` takes."""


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
        sides = [self.engines.baseline, self.engines.candidate]
        if not all(engine.shipped for engine in sides):
            return []
        return [engine for engine in (*sides, self.reference) if engine and engine.shipped]


def read_sides(options: CompareOptions, progress: Progress) -> Sides:
    """Find out what is to be compared. This is quick, and changes nothing."""
    base_engine = read_engine(options.engine, "--engine")
    head_engine = read_engine(options.head_engine or options.engine, "--head-engine")
    reference = read_engine(options.reference, "--reference") if options.reference else None
    if reference in (base_engine, head_engine):
        raise UsageError("--reference must be a third engine, since a side cannot judge itself.")
    if isinstance(base_engine, Path) or isinstance(head_engine, Path):
        _refuse_miniatures(options.models)
    base: Source = Installed()
    head: Source = Installed()
    if options.base is not None and options.head is not None:
        base = read_source(options.base, "BASE", options.repo, engine_imports(base_engine))
        head = read_source(options.head, "HEAD", options.repo, engine_imports(head_engine))
    if isinstance(head, Ref) and _has_uncommitted_edits(head):
        progress.warn("Your uncommitted edits are left out. To include them, give . as HEAD.")
    return Sides(
        base=Recipe("baseline", base, base_engine, engine_places(base_engine, (base, head))),
        head=Recipe("candidate", head, head_engine, engine_places(head_engine, (base, head))),
        reference=reference,
        commits=bisection.commits_between(base, head) if options.bisect else [],
    )


def compare(sides: Sides, options: CompareOptions, progress: Progress) -> Comparison:
    share_an_engine = sides.base.engine == sides.head.engine
    comparison = Comparison(
        created=now(),
        base=_described(sides.base.source, options.engine),
        head=_described(sides.head.source, options.head_engine or options.engine),
        max_slowdown=options.max_slowdown,
        quick=options.work.quick,
        command=options.command,
        accept_change=options.accept_change,
        self_check=options.base is None and share_an_engine,
    )
    testbed = Testbed(options, progress)
    left_out = {side: LeftOut() for side in COMPARED_SIDES}
    with temporary_folder() as folder:
        try:
            prepared = _prepare(sides, folder, progress, left_out)
        except (RunError, OSError) as error:
            trouble = trouble_of(error, "build")
            _refuse_if_left_out(trouble, left_out)
            return conclude(structs.replace(comparison, trouble=trouble))

        models = _with_changed(testbed.models, options, prepared.engines)
        work = replace(
            options.work, is_self_check=comparison.self_check, share_an_engine=share_an_engine
        )
        timed_work = work
        if options.confirms:
            timed = sum(work.times(model.is_miniature) for model in models)
            unsettled = partial(looks_too_slow, max_slowdown=options.max_slowdown, models=timed)
            timed_work = replace(work, goes_on=unsettled)
        records = []
        for model in models:
            record = _measure(model, testbed, prepared, timed_work, options)
            _refuse_if_left_out(record.trouble, left_out)
            records.append(with_commands(record, model.given, options))
        comparison = conclude(structs.replace(comparison, models=tuple(records)))
        if not options.bisect:
            return comparison
        symptom = bisection.symptom_of(comparison, work)
        if symptom is None:
            progress.note(
                "There is nothing to bisect: HEAD was not shown to be slower or different."
            )
            return comparison
        model = next(each for each in models if each.name == symptom.model)
        with testbed.open(model, prepared.builders) as bench:
            found = _bisect(symptom, sides, bench, prepared)
        return structs.replace(comparison, bisection=found)


def _refuse_miniatures(models: Sequence[str]) -> None:
    for model in models:
        if model == CHANGED or model.startswith(MINIATURE_PREFIX):
            raise UsageError(
                f"--model {model}: only mlx-lm and transformers have miniatures. For an engine of"
                " your own, name a real model."
            )


def _prepare(
    sides: Sides, folder: Path, progress: Progress, left_out: Mapping[Side, LeftOut]
) -> _Prepared:
    base = prepare_side(sides.base, folder / "baseline", progress, left_out["baseline"])
    head = prepare_side(sides.head, folder / "candidate", progress, left_out["candidate"])
    reference = None
    if sides.reference:
        reference = prepare_reference(sides.reference, base, folder / "reference", progress)
    return _Prepared(Contenders(baseline=base, candidate=head), reference)


def _with_changed(
    models: Sequence[NamedModel], options: CompareOptions, engines: Contenders
) -> list[NamedModel]:
    """Put the miniatures of `--model changed` after the others. The last says what is left out."""
    if CHANGED not in options.models:
        return list(models)
    touched = changed_architectures(
        import_path(engines.baseline),
        import_path(engines.candidate),
        engines.candidate.shipped,
        MOST_CHANGED,
    )
    named = {model.given for model in models}
    types = [each for each in touched.chosen if MINIATURE_PREFIX + each not in named]
    miniatures = [miniature_of_type(each) for each in types[:-1]]
    miniatures += [miniature_of_type(each, touched.left_out) for each in types[-1:]]
    return [*models, *miniatures]


def _measure(
    model: NamedModel, testbed: Testbed, prepared: _Prepared, work: Work, options: CompareOptions
) -> ModelRecord:
    try:
        with testbed.open(model, prepared.builders) as bench:
            return measure_model(bench, prepared.engines, prepared.reference, work)
    except NoMiniatureError as error:
        if model.given in options.models:
            raise UsageError(f"--model {model.name}: no miniature can be made. {error}") from None
        findings = (skipped(MINIATURE, str(error)),)
        return structs.replace(testbed.record_of(model), timed=False, findings=findings)
    except (RunError, OSError) as error:
        return structs.replace(testbed.record_of(model), trouble=trouble_of(error, "load"))


def _has_uncommitted_edits(ref: Ref) -> bool:
    """Say whether this is the commit that is checked out, and its files have been changed."""
    if ref.commit != ref.repository.resolve("HEAD"):
        return False
    return bool(ref.repository.ask("status", "--porcelain", "--untracked-files=no"))


def _refuse_if_left_out(trouble: Trouble | None, left_out: Mapping[Side, LeftOut]) -> None:
    if trouble and trouble.side:
        left_out[trouble.side].refuse_if_missed(COMPARED_SIDES[trouble.side], trouble.detail)


def _described(source: Source, engine: str) -> ComparedSide:
    commit = source.commit if isinstance(source, Ref) else None
    return ComparedSide(given=one_line(source.given), commit=commit, engine=one_line(engine))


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
                engine = prepare_side(recipe, folder / "candidate", progress, LeftOut())
                engines = replace(prepared.engines, candidate=engine)
                return measure_model(model, engines, prepared.reference, work)
        except (RunError, OSError) as error:
            return structs.replace(model.record, trouble=trouble_of(error, "build"))
        except UsageError:
            return None

    return bisection.bisect(head, sides.commits, symptom, measure=measure_commit, progress=progress)
