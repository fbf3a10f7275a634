"""What is measured, and what it is measured on."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from mlx_referee.errors import Code, RunError
from mlx_referee.formats.settings import ChatSettings, Limits, config_setting
from mlx_referee.formats.types import Device, Side
from mlx_referee.progress import Progress

if TYPE_CHECKING:  # scoring, and so validating, has no need to load the sandboxes
    from mlx_referee.isolation.devices import DeviceWatch
    from mlx_referee.isolation.launcher import Launcher


@dataclass(frozen=True)
class Engine:
    """One side: a folder of code, and the weights that it loads."""

    side: Side
    code: Path
    weights: Path
    is_rival: bool = False
    """Whether it is another submission, on the baseline's side."""
    packages: tuple[Path, ...] = ()
    """Folders of its own packages, which are imported in place of the referee's."""
    modules: frozenset[str] = frozenset()
    """The top-level modules that make this side what it is. They must come from `packages`."""

    def blame(self, error: RunError) -> RunError:
        """Turn what would fail a candidate into an incomplete run, if the other side did it."""
        if self.side == "candidate":
            return error
        return error.blamed_on(Code.RIVAL_FAILED if self.is_rival else Code.BASELINE_FAILED)


@dataclass(frozen=True, kw_only=True)
class Bench:
    """What both engines share: how workers start, their caps, and the shape of requests."""

    launcher: "Launcher"
    limits: Limits
    max_tokens: int
    chunk_tokens: int
    cold_files: bool
    reference: Path
    """A folder of links to the reference model's files, so its neighbours stay out of sight."""
    progress: Progress
    device: Device = "cpu"
    settle_seconds: float = 0.0
    """How long a measurement may wait in all, for a machine that is slow or hot."""
    watch: "DeviceWatch | None" = None
    """It is there only while sides are being timed."""
    chat: ChatSettings = field(default_factory=ChatSettings)
    float32: bool = False
    """Whether engines are asked to compute in float32, as the reference does."""
    reuses_kernels: bool = False
    """Whether a side's workers share what its first one compiled. On a GPU they always do."""
    kernels: Path | None = None
    """Where that is kept, within `keeping_kernels`."""
    spare_cores: tuple[tuple[int, ...], ...] = ()
    """Sets of cores, on each of which a later session's workers may load beside the next one's."""
    shows_output: bool = False
    """Whether what a candidate prints is shown. Never with hidden data."""
    spent: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """Seconds that workers have taken so far, by the folder of their code."""

    @property
    def reference_mounts(self) -> list[Path]:
        return [self.reference, *(link.resolve() for link in self.reference.iterdir())]

    def model_setting(self, *names: str) -> int | None:
        return config_setting(self.reference / "config.json", *names)


@contextmanager
def blaming(engine: Engine) -> Iterator[None]:
    """Lay a failure within at this engine's door."""
    try:
        yield
    except RunError as error:
        raise engine.blame(error) from None
