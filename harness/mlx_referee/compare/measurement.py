"""Measures two prepared sides on one model: a first look, the timed sessions, and the replay."""

import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from msgspec.structs import replace as changed

from mlx_referee.compare.checks import check_fidelity
from mlx_referee.compare.conclusion import same_model
from mlx_referee.compare.first_look import look_at_both, sampler_check
from mlx_referee.compare.plan import (
    MOST_ROUNDS,
    WARM_UP_PROMPT,
    WARM_UP_TOKENS,
    Pace,
    Plan,
    Work,
    filling_its_time,
    make_plan,
)
from mlx_referee.errors import Code, Exit, RunError, UsageError
from mlx_referee.formats.comparison import (
    MAX_DETAIL,
    PAST_1024,
    Check,
    ModelRecord,
    TimedSession,
    Trouble,
)
from mlx_referee.formats.corpus import Corpus
from mlx_referee.formats.identity import Machine
from mlx_referee.formats.scenarios import MAX_PROMPT_TOKENS, Scenario
from mlx_referee.formats.settings import CONTEXT_SETTINGS, Limits
from mlx_referee.formats.text import neutralise
from mlx_referee.formats.timings import Schedule
from mlx_referee.formats.types import Side
from mlx_referee.isolation.caps import usable_cores
from mlx_referee.isolation.launcher import Launcher
from mlx_referee.measure.engine import Bench, Engine, blaming
from mlx_referee.measure.generation import Texts, time_generation, write_both
from mlx_referee.measure.prompts import (
    Drawer,
    Exchange,
    Material,
    Programme,
    draw_programme,
    read_material,
)
from mlx_referee.measure.replay import replay
from mlx_referee.measure.runtime import start_worker
from mlx_referee.models.checkpoints import Checkpoint
from mlx_referee.models.sizes import model_size
from mlx_referee.progress import Progress
from mlx_referee.services.packages import is_damaged
from mlx_referee.storage.cache import machine_lock, temporary_folder
from mlx_referee.storage.files import tells_of_a_full_disk
from mlx_referee.storage.trees import TreeError
from mlx_referee.storage.weights import describe_output

STINT_SECONDS, SETTLE_SECONDS, CHUNK_TOKENS = 0.15, 20.0, 256
_USUAL_TOKENS = 2304
"""No scenario holds more, unless it is part of a sweep."""
_SLOW_WEIGHTS = (
    "This model is quantised. MLX is some twenty times slower with such weights on a CPU, so the"
    " comparison will take long. A 16-bit model is quicker here."
)


@dataclass(frozen=True)
class ModelBench:
    """One model, ready to be measured. `record` names it and the machine."""

    bench: Bench
    material: Material
    record: ModelRecord
    fits_twice: bool


@contextmanager
def open_model(
    record: ModelRecord,
    checkpoint: Checkpoint,
    corpus: Corpus,
    launcher: Launcher,
    machine: Machine,
    work: Work,
    progress: Progress,
) -> Iterator[ModelBench]:
    tokens = max([_USUAL_TOKENS, *(length + 16 for length in work.sweep)])
    tokens = min(tokens, checkpoint.setting(*CONTEXT_SETTINGS) or MAX_PROMPT_TOKENS)
    size = model_size(checkpoint.size, checkpoint.files["config.json"])
    if (on_cpu := machine.device == "cpu") and size.bits < 16:
        progress.warn(_SLOW_WEIGHTS)
    memory_gb = 0.9 * min(machine.memory_gb, machine.card_memory_gb or machine.memory_gb)
    # These only stop a hang, or a side that would take the machine down.
    limits = Limits(
        memory_gb=memory_gb,
        processes=256,
        scratch_gb=8,
        weights_gb=1 + 5 * size.parameters / 1e9,
        transform_seconds=3600,
        load_seconds=300 + checkpoint.size / 50e6,
        request_seconds=120 + 2 * tokens * sum(size.token_seconds(on_cpu)),
        run_seconds=1_000_000,
    )
    with temporary_folder() as reference:
        for name, path in checkpoint.files.items():
            (reference / name).symlink_to(path)
        bench = Bench(
            launcher=launcher.on_device(machine.device),
            limits=limits,
            max_tokens=tokens,
            chunk_tokens=CHUNK_TOKENS,
            cold_files=False,
            reference=reference,
            progress=progress,
            device=machine.device,
            settle_seconds=0 if on_cpu else SETTLE_SECONDS,
            reuses_kernels=True,
        )
        fits_twice = 2 * size.memory_bytes(on_cpu, tokens) <= memory_gb * 1e9
        record = changed(record, machine=machine)
        yield ModelBench(bench, read_material(bench, corpus)[0], record, fits_twice)


def measure(model: ModelBench, base: Engine, head: Engine, work: Work) -> ModelRecord:
    """Return what was found. If a side or the machine fails, the record's `trouble` says so."""
    try:
        record = _measure(model, base, head, work)
    except UsageError:
        if trouble := _damage(model.bench, base, head):
            return changed(model.record, trouble=trouble)
        raise
    went_wrong = record.trouble is not None or same_model(record) is False
    if went_wrong and (trouble := _damage(model.bench, base, head)):
        return changed(model.record, trouble=trouble)
    return record


def _damage(bench: Bench, *engines: Engine) -> Trouble | None:
    """Look for files that were lost or spoilt under the workers, which is neither side's fault."""
    packages = [folder for engine in engines for folder in engine.packages]
    needed = [*packages, *(engine.code for engine in engines), *bench.reference_mounts]
    if all(path.exists() for path in needed) and not any(map(is_damaged, packages)):
        return None
    detail = (
        "The model or the cache was removed or damaged during the comparison. Run it again, and"
        " what the cache lacks is made anew."
    )
    return Trouble(side=None, stage="run", detail=detail)


def _measure(model: ModelBench, base: Engine, head: Engine, work: Work) -> ModelRecord:
    record, bench = model.record, model.bench
    stage: Literal["load", "run"] = "load"
    with machine_lock(bench.progress), temporary_folder() as folder:
        try:
            base, head = (_with_weights(bench, e, folder / e.side) for e in (base, head))
            looks = look_at_both(
                bench, base, head, None if work.quick else model.material, model.fits_twice
            )
            lacks = {side: look.lacks for side, look in looks.items()}
            plan = make_plan(work.kinds, work.sweep, bench.device != "cpu", bench.max_tokens, lacks)
            imports = tuple(each for look in looks.values() for each in look.imports)
            checks = [sampler_check(looks)]
            if not (work.probes and plan.probe):
                reason = "The model or an engine cannot hold it." if work.probes else "Not asked."
                checks.append(Check(name=PAST_1024, outcome="skipped", reason=reason))
            record = changed(record, imports=imports, scenarios=tuple(plan.asked))
            record, stage = changed(record, checks=tuple(checks)), "run"
            scenarios = _scenarios(plan, work, looks["baseline"].pace)
            untimed = [plan.probe] if plan.probe and work.probes else []
            if not work.timed:
                untimed += [s for s in scenarios for _ in range(s.repeats * work.sessions)]
            texts = [_write_untimed(model, base, head, untimed)] if untimed else []
            timed = record  # it counts only once the replay has checked it
            if work.timed and scenarios:
                timed, written = _time(model, record, (base, head), scenarios, work)
                texts += written
            if texts:
                checks += check_fidelity(bench, replay(bench, base, texts))
            return changed(timed, checks=tuple(checks))
        except (RunError, OSError) as error:
            return changed(record, trouble=trouble_of(error, stage))


def trouble_of(error: RunError | OSError, stage: Literal["build", "load", "run"]) -> Trouble:
    if isinstance(error, OSError):
        error = RunError(Code.ENVIRONMENT_BROKEN, str(error))
    elif tells_of_a_full_disk(error.detail):  # its writer may have made room again as it ended
        error = RunError(Code.ENVIRONMENT_BROKEN, f"The disk was full.\n{error.detail}")
    side: Side | None = None
    if error.code is Code.BASELINE_FAILED:
        side, detail = "baseline", error.detail
    elif error.exit is Exit.FAILED:
        side, detail = "candidate", f"{error.code}: {error.detail}"
    else:
        detail = f"{error.code.meaning} {error.detail}\n{error.code.remedy}"
    detail = re.sub(r"\b(baseline|submission)/", "engine/", detail.removeprefix("crashed: "))
    return Trouble(side=side, stage=stage, detail=neutralise(detail, MAX_DETAIL))


def _with_weights(bench: Bench, engine: Engine, out: Path) -> Engine:
    """Give the engine its weights.

    An engine with a transform.py loads what that writes. Any other loads the model itself.
    """
    if not (engine.code / "transform.py").exists():
        return replace(engine, weights=bench.reference)
    bench.progress.stage("Converting the weights")
    out.mkdir()
    with blaming(engine), start_worker(bench, engine, bench.reference_mounts, [out]) as worker:
        places = {"reference": str(bench.reference), "out": str(out)}
        worker.call("transform", type(None), bench.limits.transform_seconds, **places)
    with blaming(engine):  # a link is followed into the sandbox, so it must not lead elsewhere
        try:
            describe_output(out, bench.reference, bench.limits.weights_gb * 1e9)
        except TreeError as error:
            raise RunError(Code.TRANSFORM_OUTPUT_INVALID, f"It is refused: {error}.") from None
    return replace(engine, weights=out)


def _scenarios(plan: Plan, work: Work, pace: Pace | None) -> list[Scenario]:
    chosen = [each for each in plan.scenarios if work.only is None or each.name in work.only]
    return [filling_its_time(each, pace) if pace else each for each in chosen]


def _time(
    model: ModelBench,
    record: ModelRecord,
    engines: tuple[Engine, Engine],
    scenarios: Sequence[Scenario],
    work: Work,
) -> tuple[ModelRecord, list[Texts]]:
    """Return the record with its sessions, and what was written in them."""
    schedule: Schedule = "interleaved" if model.fits_twice else "exclusive"
    texts: list[Texts] = []
    for done in range(MOST_ROUNDS):
        if done and not (work.goes_on and work.goes_on(record)):
            break
        if done:
            model.bench.progress.note("HEAD looks too slow. More sessions may settle it.")
        indexes = range(len(texts), len(texts) + work.sessions)
        programmes = {index: _draw(model, scenarios) for index in indexes}
        timed, written = time_generation(model.bench, *engines, programmes, schedule, STINT_SECONDS)
        sessions = [
            TimedSession(
                first=each.first,
                schedule=each.schedule,
                base=each.baseline.scenarios,
                head=each.candidate.scenarios,
            )
            for each in timed
        ]
        record = changed(record, sessions=(*record.sessions, *sessions))
        texts += written
    return record, texts


def _draw(model: ModelBench, scenarios: Sequence[Scenario]) -> Programme:
    """Draw a session. On a CPU, the warm-up is cut to the least that compiles the kernels."""
    programme = draw_programme(scenarios, model.material)
    if model.bench.device != "cpu":
        return programme
    warm_up = [
        Exchange(
            each.scenario, [[replace(p, tokens=p.tokens[-WARM_UP_PROMPT:]) for p in each.turns[0]]]
        ).shortened(WARM_UP_TOKENS)
        for each in programme.warm_up
    ]
    return replace(programme, warm_up=warm_up)


def _write_untimed(
    model: ModelBench, base: Engine, head: Engine, scenarios: Sequence[Scenario]
) -> Texts:
    bench, drawer = model.bench, Drawer(model.material)
    programme = Programme(secrets.token_hex(16), (), list(map(drawer.exchange, scenarios)))
    if model.fits_twice:  # BLAS threads spin, so more of them than there are cores is very slow
        threads = min(bench.launcher.threads, max(usable_cores() // 2, 1))
        bench = replace(bench, launcher=bench.launcher.with_threads(threads))
    return write_both(bench, base, head, programme, model.fits_twice)
