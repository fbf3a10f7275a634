"""`referee compare`: prepare both sides, measure each model, bisect if asked, and report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from msgspec import structs

from mlx_referee.compare import bisection
from mlx_referee.compare.conclusion import conclude, looks_too_slow
from mlx_referee.compare.copies import LeftOut
from mlx_referee.compare.environments import (
    Recipe,
    engine_imports,
    engine_places,
    prepare_side,
    read_engine,
)
from mlx_referee.compare.measurement import measure_model
from mlx_referee.compare.options import CompareOptions
from mlx_referee.compare.plan import Work
from mlx_referee.compare.sides import Ref, Source, read_source
from mlx_referee.compare.testbed import Testbed, one_line
from mlx_referee.compare.trouble import trouble_of
from mlx_referee.errors import RunError, UsageError
from mlx_referee.formats.comparison import Bisection, ComparedSide, Comparison, ModelRecord, Trouble
from mlx_referee.formats.types import COMPARED_SIDES, Side, now
from mlx_referee.measure.engine import Engine
from mlx_referee.progress import Progress
from mlx_referee.storage.cache import temporary_folder


@dataclass(frozen=True)
class Sides:
    base: Recipe
    head: Recipe
    commits: Sequence[str]
    """Those that a bisection would search."""


def read_sides(options: CompareOptions, progress: Progress) -> Sides:
    """Find out what is to be compared. This is quick, and changes nothing."""
    base_engine = read_engine(options.engine, "--engine")
    head_engine = read_engine(options.head_engine or options.engine, "--head-engine")
    base = read_source(options.base, "BASE", options.repo, engine_imports(base_engine))
    head = read_source(options.head, "HEAD", options.repo, engine_imports(head_engine))
    if isinstance(head, Ref) and _has_uncommitted_edits(head):
        progress.warn("Your uncommitted edits are left out. To include them, give . as HEAD.")
    return Sides(
        base=Recipe("baseline", base, base_engine, engine_places(base_engine, (base, head))),
        head=Recipe("candidate", head, head_engine, engine_places(head_engine, (base, head))),
        commits=bisection.commits_between(base, head) if options.bisect else [],
    )


def compare(sides: Sides, options: CompareOptions, progress: Progress) -> Comparison:
    comparison = Comparison(
        created=now(),
        base=_described(sides.base.source, options.engine),
        head=_described(sides.head.source, options.head_engine or options.engine),
        max_slowdown=options.max_slowdown,
        quick=options.work.quick,
    )
    testbed = Testbed(options, progress)
    left_out = {side: LeftOut() for side in COMPARED_SIDES}
    with temporary_folder() as folder:
        try:
            base = prepare_side(sides.base, folder / "baseline", progress, left_out["baseline"])
            head = prepare_side(sides.head, folder / "candidate", progress, left_out["candidate"])
        except (RunError, OSError) as error:
            trouble = trouble_of(error, "build")
            _refuse_if_left_out(trouble, left_out)
            return conclude(structs.replace(comparison, trouble=trouble))

        work = replace(options.work, tries_the_reference=isinstance(sides.base.engine, Path))
        if options.confirms:
            models = len(testbed.models)
            unsettled = partial(looks_too_slow, max_slowdown=options.max_slowdown, models=models)
            work = replace(work, goes_on=unsettled)
        records = []
        for name in testbed.models:
            with testbed.open(name) as model:
                record = measure_model(model, base, head, work)
            _refuse_if_left_out(record.trouble, left_out)
            records.append(record)
        comparison = conclude(structs.replace(comparison, models=tuple(records)))
        if not options.bisect:
            return comparison
        symptom = bisection.symptom_of(comparison, options.work)
        if symptom is None:
            progress.note(
                "There is nothing to bisect: HEAD was not shown to be slower or different."
            )
            return comparison
        found = _bisect(symptom, sides, testbed, base=base, progress=progress)
        return structs.replace(comparison, bisection=found)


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
    symptom: bisection.Symptom, sides: Sides, testbed: Testbed, *, base: Engine, progress: Progress
) -> Bisection:
    head = sides.head.source
    assert isinstance(head, Ref)
    with testbed.open(symptom.model) as model:

        def measure_commit(commit: str, work: Work) -> ModelRecord | None:
            recipe = replace(sides.head, source=replace(head, commit=commit))
            try:
                with temporary_folder() as folder:
                    engine = prepare_side(recipe, folder / "candidate", progress, LeftOut())
                    return measure_model(model, base, engine, work)
            except (RunError, OSError) as error:
                return structs.replace(model.record, trouble=trouble_of(error, "build"))
            except UsageError:
                return None

        return bisection.bisect(
            head, sides.commits, symptom, measure=measure_commit, progress=progress
        )
