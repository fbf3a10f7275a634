"""The machine, the models and the prompts, which every pair of sides in a comparison shares."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic

from msgspec import structs

from mlx_referee.compare.conversions import Conversion, check_tokenizers
from mlx_referee.compare.environments import Recipe
from mlx_referee.compare.miniatures import Miniature, NoMiniatureError, make_miniature
from mlx_referee.compare.named_models import NamedModel, fetch_checkpoint, fetch_models, link_files
from mlx_referee.compare.options import CompareOptions
from mlx_referee.compare.sides import Url
from mlx_referee.compare.workloads import DEEP, DEPTHS
from mlx_referee.errors import UsageError
from mlx_referee.formats.comparison import ModelRecord
from mlx_referee.formats.corpus import Corpus, read_material
from mlx_referee.formats.identity import Machine
from mlx_referee.formats.scenarios import MAX_PROMPT_TOKENS
from mlx_referee.formats.settings import CONTEXT_SETTINGS, Limits, WorkerSettings, config_setting
from mlx_referee.isolation.caps import usable_cores
from mlx_referee.isolation.launcher import Launcher
from mlx_referee.isolation.machine import NoGpuError, describe_machine, machine_warnings
from mlx_referee.isolation.selftest import choose_sandbox
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.engine import Contenders, Engine
from mlx_referee.measure.memory_fit import pairs_that_fit, usable_memory_gb
from mlx_referee.models.gguf_model import gguf_file
from mlx_referee.models.sizes import ModelSize, model_size
from mlx_referee.progress import Progress
from mlx_referee.storage.bundled import GRADED_TEXTS, PROMPTS
from mlx_referee.storage.cache import temporary_folder

CHUNK_TOKENS = 256
_MOST_PAIRS = 10
_ENOUGH_LARGE_PAIRS = 3
"""One each for the checks in float32, for those in the model's own type, and for the first look."""
_SMALL_WORKER_GB = 2.0
_USUAL_TOKENS = 2304
"""No scenario holds more, unless it is part of a sweep."""
_SWEEP_OUTPUT_TOKENS = 16
_URL_REQUEST_SECONDS = 3600
"""A URL's machine, and often its model's size, are unknown. Its worker notices a stall anyway."""
_SLOW_WEIGHTS = (
    "This model is quantised. MLX is some twenty times slower with such weights on a CPU, so the"
    " comparison will take long. A 16-bit model is quicker here."
)
_SLOW_CONVERSION = (
    "MLX is slow with quantised weights on a CPU, so the speedup here says nothing about a GPU."
    " --no-timing gives the grades alone."
)


@dataclass(frozen=True, kw_only=True)
class ModelBench:
    """One model, ready to be checked and timed. `record` names it and the machine."""

    named: NamedModel
    bench: Bench
    size: ModelSize
    texts: Corpus
    graded_texts: Corpus
    record: ModelRecord
    memory_gb: float
    opening_seconds: float
    """What it took to get it ready, which counts towards its time."""
    workshop: Path
    """A folder for small models, which every worker of the checks can read."""
    making_miniature: Future[Miniature]
    conversion: Conversion | None = None
    drafter_gb: float = 0.0
    had_kernels: bool = False
    """Whether an earlier run has left kernels for both sides."""

    @property
    def miniature(self) -> Miniature | None:
        """Wait for it. On a GPU it is made while the sides load."""
        try:
            return self.making_miniature.result()
        except NoMiniatureError:
            return None

    @property
    def why_no_miniature(self) -> str:
        return str(self.making_miniature.exception() or "")

    @property
    def head_size(self) -> ModelSize:
        return self.conversion.size if self.conversion else self.size

    def for_conversion(self, conversion: Conversion) -> "ModelBench":
        """Its record then goes by the conversion's name."""
        record = structs.replace(
            self.record,
            model=conversion.named.name,
            revision=conversion.named.revision,
            base_model=self.record.model,
            base_revision=self.record.revision,
        )
        return replace(self, conversion=conversion, record=record)

    @property
    def device_name(self) -> str:
        machine = self.record.machine
        assert machine is not None
        return machine.hardware

    @property
    def compiles_beside_the_checks(self) -> bool:
        """Whether the timing's workers get their kernels ready while the checks run."""
        return self.bench.on_gpu and self._pairs_at_once > 1

    @property
    def has_slow_quantised_kernels(self) -> bool:
        """Metal's and a CPU's come with MLX. CUDA's are compiled as they are needed."""
        return self.bench.device == "cuda"

    @property
    def lanes(self) -> int:
        """How many workers each side may have for the checks."""
        return max(self._pairs_at_once - self.compiles_beside_the_checks, 1) + self.small_lanes

    @property
    def small_lanes(self) -> int:
        """How many of those have room only for miniatures and stand-ins."""
        pairs = self._pairs_at_once
        return self._small_pairs_beside(pairs) if pairs and self.bench.on_gpu else 0

    @property
    def holds_both_types(self) -> bool:
        """Whether each of those workers has room for the model in float32 and in its own type."""
        return self.pairs_that_fit(in_float32=True) >= 2 * self._pairs_at_once > 0

    @property
    def _pairs_at_once(self) -> int:
        """Count those that hold the model. On a GPU, some may give way to more that do not."""
        wanted = self._pairs_for_the_cores
        pairs = min(self.pairs_that_fit(in_float32=True), wanted)
        while self.bench.on_gpu and pairs > _ENOUGH_LARGE_PAIRS:
            if pairs + self._small_pairs_beside(pairs) == wanted:
                break
            pairs -= 1
        return pairs

    @property
    def _pairs_for_the_cores(self) -> int:
        """A GPU's worker often waits, so there may be a few more of those than cores."""
        cores = usable_cores()
        return min(cores * 5 // 8 if self.bench.on_gpu else cores // 2, _MOST_PAIRS)

    def _small_pairs_beside(self, pairs: int) -> int:
        left_gb = self.memory_gb - 2 * pairs * self._worker_gb(in_float32=True, tokens=0)
        return min(pairs_that_fit(_SMALL_WORKER_GB, left_gb), self._pairs_for_the_cores - pairs)

    def pairs_that_fit(self, *, in_float32: bool = False, tokens: int = 0) -> int:
        """Count pairs of workers, for requests of `tokens` or else of the usual length."""
        return pairs_that_fit(self._worker_gb(in_float32, tokens), self.memory_gb)

    def timed_context(self, engines: Contenders) -> int:
        """Return the most tokens that a timed request may have.

        A runtime.py has been promised a limit, and a server is started with one. Any other side
        goes as deep as memory allows.
        """
        context = self.bench.model_setting(*CONTEXT_SETTINGS) or MAX_PROMPT_TOKENS
        is_a_pair = self.pairs_that_fit() > 0
        depths = [
            depth
            for depth in DEPTHS
            if engines.are_shipped
            and not engines.has_a_server
            and depth <= context
            and self._worker_gb(in_float32=True, tokens=depth) <= self.memory_gb
            and (self.pairs_that_fit(tokens=depth) > 0) == is_a_pair
        ]
        return max([self.bench.max_tokens, *depths])

    def _worker_gb(self, in_float32: bool, tokens: int) -> float:
        """On a CPU a model is always in float32. On a GPU, quantised weights stay as they are."""
        bench = self.bench
        needs = []
        for size in (self.size, self.head_size):
            widened = bench.widens_weights and (
                not bench.on_gpu or (in_float32 and size.bits >= 16)
            )
            needs.append(size.memory_bytes(widened, max(tokens, bench.max_tokens)) / 1e9)
        return max(needs) + self.drafter_gb


class Testbed:
    def __init__(self, options: CompareOptions, progress: Progress, *sides: Recipe) -> None:
        self._progress = progress
        self._options = options
        self._corpus = Corpus.of(read_material(options.texts or PROMPTS, options.encoding))
        if not self._corpus.prose:
            raise UsageError("--texts: they hold no text. Name other files, or leave it out.")
        self._graded_texts = self._corpus
        if not options.texts:
            self._graded_texts = Corpus.of(read_material(GRADED_TEXTS))
        with_code = options.trust_remote_code
        with_weights = not all(isinstance(side.source, Url) for side in sides)
        self._has_a_url = any(isinstance(side.source, Url) for side in sides)
        self.models = fetch_models(
            options.models, progress, with_code=with_code, with_weights=with_weights
        )
        self.head_models = [
            fetch_checkpoint(
                given, "--head-model", progress, with_code=with_code, with_weights=with_weights
            )
            for given in options.head_models
        ]
        self.conversions: list[Conversion] = []
        self._drafter_gb = 0.0

        progress.stage("Testing the sandbox")
        launcher = Launcher(choose_sandbox(official=False), WorkerSettings(device=options.device))
        self._machine = _describe_machine(launcher, progress)
        self._launcher = launcher.on_device(self._machine.device)
        self._memory_gb = usable_memory_gb(self._machine.memory_gb, self._machine.card_memory_gb)

    def add_checkpoints(self, drafters: Sequence[Path], folder: Path) -> None:
        """Take the conversions and the draft models, or refuse one with another vocabulary."""
        if not (self.head_models or drafters):
            return
        folders = {each.name: link_files(each.files, folder) for each in self.head_models}
        for model in self.models:  # with conversions there is only one
            bench = self._bench(link_files(model.files, folder), _size_of(model.files))
            findings = check_tokenizers(bench, folders, drafters)
        self.conversions = [
            Conversion(
                named=each,
                folder=folders[each.name],
                size=_size_of(each.files),
                findings=findings[each.name],
            )
            for each in self.head_models
        ]
        sizes = [_size_of({path.name: path for path in each.iterdir()}) for each in drafters]
        self._drafter_gb = max((size.loaded_bytes(on_cpu=True) / 1e9 for size in sizes), default=0)
        is_slow = self._machine.device == "cpu" and self._options.work.timed
        if is_slow and any(_is_slow_on_a_cpu(each.named, each.size) for each in self.conversions):
            self._progress.warn(_SLOW_CONVERSION)

    def record_of(self, model: NamedModel) -> ModelRecord:
        return ModelRecord(model=model.name, revision=model.revision, machine=self._machine)

    @contextmanager
    def open(self, model: NamedModel, builders: Sequence[Engine]) -> Iterator[ModelBench]:
        """Raises NoMiniatureError if a miniature was named, and no builder can make it."""
        self._progress.note(f"Model {model.name}")
        began = monotonic()
        with (
            temporary_folder() as model_folder,
            temporary_folder() as workshop,
            ThreadPoolExecutor(1) as pool,
        ):
            for name, path in model.files.items():
                (model_folder / name).symlink_to(path)
            bench = self._bench(model_folder, _size_of(model.files))
            making = self._begin_miniature(pool, bench, model, builders, workshop)
            if model.is_miniature:
                miniature = making.result()
                model_folder = miniature.with_own_tokenizer or miniature.small
            size = _size_of({path.name: path for path in model_folder.iterdir()})
            if self._machine.device == "cpu" and _is_slow_on_a_cpu(model, size):
                self._progress.warn(_SLOW_WEIGHTS)
            yield ModelBench(
                named=model,
                bench=self._bench(model_folder, size),
                size=size,
                texts=self._corpus,
                graded_texts=self._graded_texts,
                drafter_gb=self._drafter_gb,
                record=self.record_of(model),
                memory_gb=self._memory_gb,
                opening_seconds=monotonic() - began,
                workshop=workshop,
                making_miniature=making,
            )

    def _begin_miniature(
        self,
        pool: ThreadPoolExecutor,
        bench: Bench,
        model: NamedModel,
        builders: Sequence[Engine],
        workshop: Path,
    ) -> Future[Miniature]:
        """On a GPU, a real model's is made while the sides load. Any other is made at once."""
        seed = self._options.work.seed
        if bench.on_gpu and not model.is_miniature:
            return pool.submit(make_miniature, bench.quiet(), model, builders, workshop, seed)
        made: Future[Miniature] = Future()
        try:
            made.set_result(make_miniature(bench, model, builders, workshop, seed))
        except NoMiniatureError as error:
            made.set_exception(error)
        return made

    def _bench(self, model_folder: Path, size: ModelSize) -> Bench:
        work = self._options.work
        named = [length + _SWEEP_OUTPUT_TOKENS for length in work.sweep]
        named += DEPTHS[:1] if DEEP in work.kinds else []
        context = config_setting(model_folder / "config.json", *CONTEXT_SETTINGS)
        tokens = min(max([_USUAL_TOKENS, *named]), context or MAX_PROMPT_TOKENS)
        device = self._machine.device
        fits_in_float32 = size.memory_bytes(True, tokens) / 1e9 <= self._memory_gb
        limits = _roomy_limits(size, tokens, self._machine.memory_cap_gb, on_cpu=device == "cpu")
        if self._has_a_url:
            seconds = max(limits.request_seconds, _URL_REQUEST_SECONDS)
            limits = structs.replace(limits, request_seconds=seconds)
        return Bench(
            launcher=self._launcher,
            limits=limits,
            device=device,
            model_folder=model_folder,
            max_tokens=tokens,
            chunk_tokens=CHUNK_TOKENS,
            trust_remote_code=self._options.trust_remote_code,
            widens_weights=fits_in_float32 and gguf_file(model_folder) is None,
            progress=self._progress,
        )


def _is_slow_on_a_cpu(model: NamedModel, size: ModelSize) -> bool:
    return size.bits < 16 and not (model.is_miniature or model.is_gguf)


def _size_of(files: Mapping[str, Path]) -> ModelSize:
    stored_bytes = sum(path.stat().st_size for path in files.values())
    return model_size(stored_bytes, files.get("config.json"))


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
