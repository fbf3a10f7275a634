"""What is measured: a side's code with its weights, and who is blamed when it fails."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from msgspec import structs

from mlx_referee.errors import Code, RunError
from mlx_referee.formats.types import Side
from mlx_referee.serving import Server


@dataclass(frozen=True)
class Engine:
    """A folder of code, and the weights that it loads."""

    side: Side
    code: Path
    weights: Path
    is_rival: bool = False
    """Whether it is another submission, on the baseline's side."""
    float32: bool = False
    """Whether it is asked to compute in float32, as the reference is."""
    shipped: str = ""
    """Its name, if it is one of the engines that `referee compare` ships."""
    packages: tuple[Path, ...] = ()
    """Folders of its own packages, which are imported in place of the referee's."""
    modules: frozenset[str] = frozenset()
    """The top-level modules that make this side what it is. They must come from `packages`."""
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """What the user set for a shipped engine's completions."""
    option_folders: tuple[Path, ...] = ()
    """The folders that those name."""
    server: Server | None = None
    server_files: tuple[Path, ...] = ()
    """What a server that we start has to read, besides the weights."""

    @property
    def is_at_a_url(self) -> bool:
        return bool(self.server and self.server.url)

    def serving(self, server: Server, **details: Any) -> Self:
        """Return this engine as a server. Its API is then the name of what is shipped."""
        return replace(self, server=structs.replace(server, **details), shipped=server.api)

    def blame(self, error: RunError) -> RunError:
        """Turn what would fail a candidate into an incomplete run, if the other side did it."""
        if self.side == "candidate":
            return error
        return error.blamed_on(Code.RIVAL_FAILED if self.is_rival else Code.BASELINE_FAILED)


@dataclass(frozen=True)
class Contenders:
    """The engines of a measurement. A `rival` is timed in the baseline's place."""

    baseline: Engine
    candidate: Engine
    rival: Engine | None = None

    @property
    def are_shipped(self) -> bool:
        """Whether both do completions, as every engine but a runtime.py does."""
        return bool(self.baseline.shipped and self.candidate.shipped)

    @property
    def has_a_server(self) -> bool:
        return bool(self.baseline.server or self.candidate.server)

    @property
    def has_a_url(self) -> bool:
        return self.baseline.is_at_a_url or self.candidate.is_at_a_url


@contextmanager
def blaming(engine: Engine) -> Iterator[None]:
    """Attribute a RunError to this engine."""
    try:
        yield
    except RunError as error:
        raise engine.blame(error) from None
