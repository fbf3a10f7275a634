"""What engines are measured on: how their workers start, their caps, and the model."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

from mlx_referee.formats.settings import ChatSettings, Limits, config_setting
from mlx_referee.formats.types import Device
from mlx_referee.measure.clock import RunTime
from mlx_referee.measure.kernels import KernelCache
from mlx_referee.progress import Progress

if TYPE_CHECKING:  # scoring, and so validating, has no need to load the sandboxes
    from mlx_referee.isolation.launcher import EngineRole, Launcher

# Rough costs in decode steps, for the progress bar alone.
LOAD_WORK = 50
PREFILL_TOKEN_WORK = 1 / 14


@dataclass(frozen=True, kw_only=True)
class Bench:
    """What every worker of a measurement shares."""

    is_contest: ClassVar[bool] = False
    """Advice differs: a contest has a challenge.toml, and a comparison has flags."""

    launcher: "Launcher"
    limits: Limits
    device: Device = "cpu"
    model_folder: Path
    """A folder of links to the model's files, so that their neighbours stay out of sight."""
    chat: ChatSettings = field(default_factory=ChatSettings)
    max_tokens: int
    chunk_tokens: int
    role: "EngineRole" = "submission"
    """Whether a worker loads an engine's runtime, or what it has for completions."""
    cold_files: bool = False
    trust_remote_code: bool = False
    """Whether the model's own Python files may run in a worker. Never in a contest."""
    widens_weights: bool = True
    """Whether there is room for all of the model's weights in float32."""
    progress: Progress
    shows_output: bool = False
    """Whether what a candidate prints is shown. Never with hidden data."""

    # These two are not settings. Earlier workers leave something in them for later ones.
    run_time: RunTime = field(default_factory=RunTime)
    kernels: KernelCache = field(default_factory=KernelCache)

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def model_mounts(self) -> list[Path]:
        files = [link.resolve() for link in self.model_folder.iterdir()]
        return [self.model_folder, *files]

    def model_setting(self, *names: str) -> int | None:
        return config_setting(self.model_folder / "config.json", *names)

    def on_all_cores(self) -> Self:
        """Return a bench for work that is not timed, such as compiling."""
        return replace(self, launcher=replace(self.launcher, cores=()))

    def quiet(self) -> Self:
        """Return a bench that shows no progress, for work that runs beside other work."""
        return replace(self, progress=Progress())

    def for_two_at_once(self, cores: int) -> Self:
        """Give each worker half of the cores. BLAS threads spin, so too many are very slow."""
        threads = min(self.launcher.threads, max(cores // 2, 1))
        return replace(self, launcher=self.launcher.with_threads(threads))
