"""Measures two prepared sides on one model: first the checks, and then the timing."""

from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from pathlib import Path
from time import monotonic

from msgspec import structs

from mlx_referee.compare.checks import names
from mlx_referee.compare.checks.case import SideReading
from mlx_referee.compare.checks.findings import skipped
from mlx_referee.compare.checks.servers.suite import ServerChecks, open_server_checks
from mlx_referee.compare.checks.suite import CheckedModel, ModelChecks, open_checks
from mlx_referee.compare.checks.verdicts import Crash
from mlx_referee.compare.conclusion import same_model
from mlx_referee.compare.interruption import InterruptedModel
from mlx_referee.compare.kept_kernels import blames_a_kernel, kept_kernels
from mlx_referee.compare.option_trials import require_offered
from mlx_referee.compare.plan import Work
from mlx_referee.compare.quality.decision import is_meant_to_differ, passages_for, with_grade
from mlx_referee.compare.quantised_kernels import compile_quantised_kernels
from mlx_referee.compare.testbed import ModelBench
from mlx_referee.compare.timing import ModelTiming
from mlx_referee.compare.timing_terms import base_cannot_generate
from mlx_referee.compare.trouble import find_damage, trouble_of
from mlx_referee.errors import Code, RunError, UsageError
from mlx_referee.formats.comparison import Imported, ModelRecord, Stage
from mlx_referee.formats.types import as_label
from mlx_referee.interrupts import Interrupted
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.engine import Contenders, Engine
from mlx_referee.measure.transform import transform_weights
from mlx_referee.storage import kernel_archives
from mlx_referee.storage.cache import machine_lock, temporary_folder

_MOST_IMPORTS = 32


def measure_model(
    model: ModelBench, engines: Contenders, reference: Engine | None, work: Work
) -> ModelRecord:
    """Return what was found. If a side or the machine fails, the record's `trouble` says so."""
    both = [engines.baseline, engines.candidate]
    kernels = kept_kernels(engines, model.device_name)
    model = replace(
        model,
        bench=replace(model.bench, kernels=kernels),
        had_kernels=all(map(kernels.has_any_for, both)),
    )
    archives = [each for each in kernels.lasting.values() if each.exists()]
    try:
        record = _measure(model, engines, reference, work)
        if archives and blames_a_kernel(record):
            model.bench.progress.note("A kept kernel may be damaged, so this begins again.")
            for archive in archives:
                kernel_archives.drop(archive)
            record = _measure(model, engines, reference, work)
    except UsageError:
        if damage := find_damage(model.bench, both):
            return structs.replace(model.record, trouble=damage)
        raise
    if record.trouble is None and same_model(record) is not False:
        return record
    if damage := find_damage(model.bench, both):
        return structs.replace(model.record, trouble=damage)
    return record


def _measure(
    model: ModelBench, engines: Contenders, reference: Engine | None, work: Work
) -> ModelRecord:
    with machine_lock(model.bench.progress), temporary_folder() as folder:
        began = monotonic() - model.opening_seconds
        record = structs.replace(model.record, timed=work.times(model.named.is_miniature))
        record = structs.replace(record, graded=is_meant_to_differ(model, engines))
        head_bench = model.bench
        if model.conversion:
            head_bench = replace(model.bench, model_folder=model.conversion.folder)
            record = structs.replace(record, findings=tuple(model.conversion.findings))
        try:
            require_offered(model.bench, engines.baseline)
            require_offered(model.bench, engines.candidate)
            # They are read now, so that too short a text is refused at once.
            passages = passages_for(model, engines) if record.graded else None
            if model.has_slow_quantised_kernels and work.checks_the_engine:
                compile_quantised_kernels(model, engines)
            engines = Contenders(
                baseline=_with_weights(model.bench, engines.baseline, folder / "base"),
                candidate=_with_weights(head_bench, engines.candidate, folder / "head"),
            )
            if reference:
                reference = _with_weights(model.bench, reference, folder / "reference")
        except (RunError, OSError) as error:
            return structs.replace(record, trouble=trouble_of(error, "load"))
        try:
            with ExitStack() as stack:
                timing = None
                if record.timed or (work.replays and not engines.are_shipped):
                    timing = stack.enter_context(closing(ModelTiming(model, engines, work, began)))
                open_suite = open_server_checks if engines.has_a_server else open_checks
                checks = open_suite(model, engines, reference, work)
                record = _check_and_time(record, checks, timing, work)
        except InterruptedModel as interruption:
            interruption.record = _with_seconds(interruption.record, began)
            raise
        record = _with_seconds(record, began)  # the grade does not count towards --time
        try:
            return with_grade(record, model, engines, work, passages)
        except Interrupted as cause:
            raise InterruptedModel(cause, record) from None


def _check_and_time(
    record: ModelRecord,
    opening_checks: AbstractContextManager[ModelChecks | ServerChecks],
    timing: ModelTiming | None,
    work: Work,
) -> ModelRecord:
    stage: Stage = "load"
    try:
        with opening_checks as checks:
            stage = "run"
            checked = checks.run()
        record = _with_findings(record, checked)
        _require_a_run(checked)
    except (RunError, OSError) as error:
        return structs.replace(record, trouble=trouble_of(error, stage))
    if checked.is_new:
        return _untimed(record, work, "BASE cannot load the model")
    if base_cannot_generate(checked.judged):
        return _untimed(record, work, "BASE crashes on the simplest request")
    try:
        return timing.run(record, checked.judged) if timing else record
    except InterruptedModel:
        raise
    except Interrupted as cause:  # before any session, but what the checks found is worth having
        raise InterruptedModel(cause, structs.replace(record, stopped_by="interrupt")) from None


def _with_seconds(record: ModelRecord, began: float) -> ModelRecord:
    return structs.replace(record, seconds=round(monotonic() - began, 1))


def _untimed(record: ModelRecord, work: Work, reason: str) -> ModelRecord:
    """A fix passes with nothing to time it against, unless the user named what to time."""
    if not record.timed:
        return record
    findings = (*record.findings, skipped(names.TIMING, reason))
    return structs.replace(record, findings=findings, timed=work.names_its_scenarios)


def _with_weights(bench: Bench, engine: Engine, out: Path) -> Engine:
    """An engine with a transform.py loads what that writes. Any other loads the model itself."""
    if not (engine.code / "transform.py").exists():
        return replace(engine, weights=bench.model_folder)
    bench.progress.stage("Converting the weights")
    out.mkdir()
    converted = replace(engine, weights=out)
    transform_weights(bench, converted)
    return converted


def _with_findings(record: ModelRecord, checked: CheckedModel) -> ModelRecord:
    imports = [
        Imported(side=side, module=_label(each.module), version=_label(each.version), own=each.own)
        for side, found in checked.imports.items()
        for each in found[:_MOST_IMPORTS]
    ]
    record = structs.replace(
        record, layer_search=checked.layer_search, checked_by=checked.checked_by
    )
    return structs.replace(
        record,
        imports=tuple(imports),
        findings=(*checked.findings, *record.findings),
        option_uses=checked.option_trials.uses,
        drafts=checked.option_trials.drafts,
    )


def _require_a_run(checked: CheckedModel) -> None:
    """Two sides that both crash on the simplest request match, but that is no pass."""
    for check in (names.PLAIN_PASS, names.DECODE):
        judged = [each for each in checked.judged if each.case.check == check]
        if any(isinstance(each.head, SideReading) for each in judged):
            continue
        for each in judged:
            if isinstance(each.base, Crash) and isinstance(each.head, Crash):
                raise RunError(Code.BASELINE_FAILED, each.base.detail)


def _label(text: str) -> str:
    return as_label(text)[:100]
