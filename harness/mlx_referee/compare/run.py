"""`referee compare`: prepare both sides, measure each model, bisect if asked, and report."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from msgspec.structs import replace as changed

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
from mlx_referee.compare.measurement import ModelBench, measure, open_model, trouble_of
from mlx_referee.compare.options import CompareOptions
from mlx_referee.compare.plan import Work
from mlx_referee.compare.sides import Ref, Source, read_source
from mlx_referee.errors import RunError, UsageError
from mlx_referee.formats.comparison import (
    MAX_MODELS,
    MAX_TEXT,
    Bisection,
    ComparedSide,
    Comparison,
    ModelRecord,
    Trouble,
)
from mlx_referee.formats.corpus import Corpus, read_material
from mlx_referee.formats.settings import WorkerSettings
from mlx_referee.formats.text import neutralise
from mlx_referee.formats.types import COMPARED_SIDES, Side, now
from mlx_referee.isolation.launcher import Launcher
from mlx_referee.isolation.machine import NoGpuError, describe_machine, machine_warnings
from mlx_referee.isolation.selftest import choose_sandbox
from mlx_referee.measure.engine import Engine
from mlx_referee.models.checkpoints import Checkpoint, ModelError, get_checkpoint, pinned_model
from mlx_referee.progress import Progress
from mlx_referee.storage.bundled import PROMPTS
from mlx_referee.storage.cache import temporary_folder
from mlx_referee.storage.files import expand_home


@dataclass(frozen=True)
class Sides:
    base: Recipe
    head: Recipe
    commits: Sequence[str]
    """Those that a bisection would search."""


class Testbed:
    """The machine, the models and the prompts, which every pair of sides shares."""

    def __init__(self, options: CompareOptions, progress: Progress) -> None:
        self._work, self._progress = options.work, progress
        self._corpus = Corpus.of(read_material(options.texts or PROMPTS, options.encoding))
        if not self._corpus.prose:
            raise UsageError("--texts: they hold no text. Name other files, or leave it out.")
        if len(names := list(dict.fromkeys(options.models))) > MAX_MODELS:
            raise UsageError(f"--model: one comparison takes at most {MAX_MODELS}. Split them up.")
        found = [_fetch_model(name, progress) for name in names]
        self.models = {record.model: (record, checkpoint) for record, checkpoint in found}

        progress.stage("Testing the sandbox")
        settings = WorkerSettings(device=options.device)
        self._launcher = Launcher(choose_sandbox(official=False), settings)
        try:
            self._machine = machine = describe_machine(self._launcher)
        except NoGpuError:
            raise UsageError(
                "--device gpu: MLX finds neither Metal nor CUDA here. Leave it out to use the CPU."
                " For an NVIDIA card, install MLX with its CUDA extra."
            ) from None
        progress.note(f"Workers run in {machine.sandbox}, on {machine.device} ({machine.backend}).")
        for warning in machine_warnings(machine):
            progress.warn(warning)

    def open(self, model: str) -> AbstractContextManager[ModelBench]:
        self._progress.note(f"Model {model}")
        shared = self._corpus, self._launcher, self._machine, self._work, self._progress
        record, checkpoint = self.models[model]
        return open_model(record, checkpoint, *shared)


def compare(sides: Sides, options: CompareOptions, progress: Progress) -> Comparison:
    base = sides.base
    head = sides.head
    comparison = Comparison(
        created=now(),
        base=_described(base.source, options.engine),
        head=_described(head.source, options.head_engine or options.engine),
        max_slowdown=options.max_slowdown,
        quick=options.work.quick,
    )
    testbed = Testbed(options, progress)
    left_out = {side: LeftOut() for side in COMPARED_SIDES}
    with temporary_folder() as folder:
        try:
            engines = [
                prepare_side(each, folder / each.side, progress, left_out[each.side])
                for each in (base, head)
            ]
        except (RunError, OSError) as error:
            trouble = trouble_of(error, "build")
            _refuse_if_left_out(trouble, left_out)
            return conclude(changed(comparison, trouble=trouble))
        unsettled = partial(
            looks_too_slow, max_slowdown=options.max_slowdown, models=len(testbed.models)
        )
        work, records = replace(options.work, goes_on=unsettled if options.confirms else None), []
        for name in testbed.models:
            with testbed.open(name) as model:
                records.append(measure(model, engines[0], engines[1], work))
            _refuse_if_left_out(records[-1].trouble, left_out)
        comparison = conclude(changed(comparison, models=tuple(records)))
        if options.bisect:
            found = _bisect(comparison, sides, testbed, engines[0], options.work, progress)
            comparison = changed(comparison, bisection=found)
    return comparison


def _refuse_if_left_out(trouble: Trouble | None, left_out: Mapping[Side, LeftOut]) -> None:
    if trouble and trouble.side:
        left_out[trouble.side].refuse_if_missed(COMPARED_SIDES[trouble.side], trouble.detail)


def read_sides(options: CompareOptions, progress: Progress) -> Sides:
    """Find out what is to be compared. This is quick, and changes nothing."""
    base_engine = read_engine(options.engine, "--engine")
    head_engine = read_engine(options.head_engine or options.engine, "--head-engine")
    base = read_source(options.base, "BASE", options.repo, engine_imports(base_engine))
    head = read_source(options.head, "HEAD", options.repo, engine_imports(head_engine))
    if (
        isinstance(head, Ref)
        and head.commit == head.repository.resolve("HEAD")
        and head.repository.ask("status", "--porcelain", "--untracked-files=no")
    ):
        progress.warn("Your uncommitted edits are left out. To include them, give . as HEAD.")
    return Sides(
        Recipe("baseline", base, base_engine, engine_places(base_engine, (base, head))),
        Recipe("candidate", head, head_engine, engine_places(head_engine, (base, head))),
        bisection.commits_between(base, head) if options.bisect else [],
    )


def _described(source: Source, engine: str) -> ComparedSide:
    commit = source.commit if isinstance(source, Ref) else None
    return ComparedSide(given=_text(source.given), commit=commit, engine=_text(engine))


def _text(given: str) -> str:
    return neutralise(" ".join(given.split()))[-MAX_TEXT:]


def _fetch_model(given: str, progress: Progress) -> tuple[ModelRecord, Checkpoint]:
    """Fetch and verify a model. A model is a folder, owner/name, or owner/name@revision."""
    is_folder = expand_home(given).is_dir()
    if given.startswith("~") and not is_folder:
        raise UsageError(f"--model {given}: is not a folder. Check the path.")
    name, _, revision = (given, "", "") if is_folder else given.partition("@")
    model = pinned_model(name, revision or None)
    try:
        checkpoint = get_checkpoint(model, Path(), progress)
    except ModelError as error:
        raise UsageError(f"--model {given}: {error.reason}") from None
    return ModelRecord(model=_text(given), revision=model.revision), checkpoint


def _bisect(
    comparison: Comparison,
    sides: Sides,
    testbed: Testbed,
    base: Engine,
    work: Work,
    progress: Progress,
) -> Bisection | None:
    if (symptom := bisection.symptom_of(comparison, work)) is None:
        progress.note("There is nothing to bisect: HEAD was not shown to be slower or different.")
        return None
    ref = sides.head.source
    assert isinstance(ref, Ref)
    with testbed.open(symptom.model) as model:

        def measure_commit(commit: str, work: Work) -> ModelRecord | None:
            recipe = replace(sides.head, source=replace(ref, commit=commit))
            try:
                with temporary_folder() as folder:
                    engine = prepare_side(recipe, folder / "candidate", progress, LeftOut())
                    return measure(model, base, engine, work)
            except (RunError, OSError) as error:
                return changed(model.record, trouble=trouble_of(error, "build"))
            except UsageError:
                return None

        limit = comparison.max_slowdown
        return bisection.bisect(ref, sides.commits, symptom, limit, measure_commit, progress)
