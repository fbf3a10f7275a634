"""The machine, the models and the prompts, which every pair of sides in a comparison shares."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mlx_referee.compare.options import CompareOptions
from mlx_referee.errors import UsageError
from mlx_referee.formats.comparison import MAX_MODELS, MAX_TEXT, ModelRecord
from mlx_referee.formats.corpus import Corpus, read_material
from mlx_referee.formats.identity import Machine
from mlx_referee.formats.scenarios import MAX_PROMPT_TOKENS
from mlx_referee.formats.settings import CONTEXT_SETTINGS, Limits, WorkerSettings
from mlx_referee.formats.text import neutralise
from mlx_referee.isolation.launcher import Launcher
from mlx_referee.isolation.machine import NoGpuError, describe_machine, machine_warnings
from mlx_referee.isolation.selftest import choose_sandbox
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.drivers.shared_noise.prompts import TokenizedCorpus, tokenize_corpora
from mlx_referee.measure.memory_fit import pairs_that_fit, usable_memory_gb
from mlx_referee.models.checkpoints import Checkpoint, ModelError, get_checkpoint, pinned_model
from mlx_referee.models.sizes import ModelSize, model_size
from mlx_referee.progress import Progress
from mlx_referee.storage.bundled import PROMPTS
from mlx_referee.storage.cache import temporary_folder
from mlx_referee.storage.files import expand_home

CHUNK_TOKENS = 256
_USUAL_TOKENS = 2304
"""No scenario holds more, unless it is part of a sweep."""
_SWEEP_OUTPUT_TOKENS = 16
_SLOW_WEIGHTS = (
    "This model is quantised. MLX is some twenty times slower with such weights on a CPU, so the"
    " comparison will take long. A 16-bit model is quicker here."
)


@dataclass(frozen=True)
class ModelBench:
    """One model, ready to be measured. `record` names it and the machine."""

    bench: Bench
    corpus: TokenizedCorpus
    record: ModelRecord
    fits_twice: bool


class _FetchedModel(NamedTuple):
    checkpoint: Checkpoint
    revision: str | None


class Testbed:
    def __init__(self, options: CompareOptions, progress: Progress) -> None:
        self._progress = progress
        self._sweep = options.work.sweep
        self._corpus = Corpus.of(read_material(options.texts or PROMPTS, options.encoding))
        if not self._corpus.prose:
            raise UsageError("--texts: they hold no text. Name other files, or leave it out.")
        given = list(dict.fromkeys(options.models))
        if len(given) > MAX_MODELS:
            raise UsageError(f"--model: one comparison takes at most {MAX_MODELS}. Split them up.")
        self._models = {one_line(name): _fetch_model(name, progress) for name in given}

        progress.stage("Testing the sandbox")
        launcher = Launcher(choose_sandbox(official=False), WorkerSettings(device=options.device))
        self._machine = _describe_machine(launcher, progress)
        self._launcher = launcher.on_device(self._machine.device)

    @property
    def models(self) -> list[str]:
        return list(self._models)

    @contextmanager
    def open(self, model: str) -> Iterator[ModelBench]:
        self._progress.note(f"Model {model}")
        checkpoint, revision = self._models[model]
        machine = self._machine
        on_cpu = machine.device == "cpu"
        size = model_size(checkpoint.size, checkpoint.files["config.json"])
        if on_cpu and size.bits < 16:
            self._progress.warn(_SLOW_WEIGHTS)
        needed = max([_USUAL_TOKENS, *(length + _SWEEP_OUTPUT_TOKENS for length in self._sweep)])
        tokens = min(needed, checkpoint.setting(*CONTEXT_SETTINGS) or MAX_PROMPT_TOKENS)
        memory_gb = usable_memory_gb(machine.memory_gb, machine.card_memory_gb)
        with temporary_folder() as model_folder:
            for name, path in checkpoint.files.items():
                (model_folder / name).symlink_to(path)
            bench = Bench(
                launcher=self._launcher,
                limits=_roomy_limits(size, tokens, memory_gb, on_cpu),
                device=machine.device,
                model_folder=model_folder,
                max_tokens=tokens,
                chunk_tokens=CHUNK_TOKENS,
                progress=self._progress,
            )
            yield ModelBench(
                bench=bench,
                corpus=tokenize_corpora(bench, self._corpus)[0],
                record=ModelRecord(model=model, revision=revision, machine=machine),
                fits_twice=pairs_that_fit(size.memory_bytes(on_cpu, tokens) / 1e9, memory_gb) > 0,
            )


def one_line(given: str) -> str:
    """Return what the user typed, as a record can hold it."""
    return neutralise(" ".join(given.split()))[-MAX_TEXT:]


def _fetch_model(given: str, progress: Progress) -> _FetchedModel:
    """Fetch and verify a model. A model is a folder, owner/name, or owner/name@revision."""
    if expand_home(given).is_dir():
        model = pinned_model(given, None)
    elif given.startswith("~"):
        raise UsageError(f"--model {given}: is not a folder. Check the path.")
    else:
        name, _, revision = given.partition("@")
        model = pinned_model(name, revision or None)
    try:
        return _FetchedModel(get_checkpoint(model, Path(), progress), model.revision)
    except ModelError as error:
        raise UsageError(f"--model {given}: {error.reason}") from None


def _describe_machine(launcher: Launcher, progress: Progress) -> Machine:
    try:
        machine = describe_machine(launcher)
    except NoGpuError:
        raise UsageError(
            "--device gpu: MLX finds neither Metal nor CUDA here. Leave it out to use the CPU."
            " For an NVIDIA card, install MLX with its CUDA extra."
        ) from None
    progress.note(f"Workers run in {machine.sandbox}, on {machine.device} ({machine.backend}).")
    for warning in machine_warnings(machine):
        progress.warn(warning)
    return machine


def _roomy_limits(size: ModelSize, tokens: int, memory_gb: float, on_cpu: bool) -> Limits:
    """These only stop a hang, or a side that would take the machine down."""
    return Limits(
        memory_gb=memory_gb,
        processes=256,
        scratch_gb=8,
        weights_gb=1 + 5 * size.parameters / 1e9,
        transform_seconds=3600,
        load_seconds=300 + size.stored_bytes / 50e6,
        request_seconds=120 + 2 * tokens * sum(size.token_seconds(on_cpu)),
        run_seconds=1_000_000,
    )
