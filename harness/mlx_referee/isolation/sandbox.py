"""The interface between the referee and an operating system's confinement."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from mlx_referee.isolation.caps import Caps
from mlx_referee.isolation.tree import ProcessTree
from mlx_referee.storage.kernel_archives import CUDA, MLX


@dataclass(frozen=True)
class Mounts:
    """What a process may touch besides the system's libraries. Paths are the same inside."""

    read_only: tuple[Path, ...]
    scratch: Path
    outputs: tuple[Path, ...] = ()
    gpu: bool = False
    children: bool = True
    """If false, a sandbox that could lose track of a child process forbids starting one."""
    port: int | None = None
    """A loopback port on which the tree may talk to itself."""
    caches: tuple[Path, ...] = ()
    """Private folders that the system's own libraries write to."""

    @property
    def writable(self) -> tuple[Path, ...]:
        return (self.scratch, *self.outputs, *self.caches)


class Sandbox(ABC):
    name: ClassVar[str]
    remedy: ClassVar[str]
    """What to do when this sandbox does not work."""
    known_gaps: ClassVar[frozenset[str]] = frozenset()
    """Self-test escapes that it cannot stop. With any, it cannot take official runs."""
    serves: ClassVar[bool] = True
    """Whether it can give a tree a loopback port, and still no network."""
    helpers: ClassVar[int] = 0
    """How many processes of its own it leaves in the tree."""

    def start(
        self, argv: Sequence[str], mounts: Mounts, env: Mapping[str, str], limits: Caps
    ) -> ProcessTree:
        """Run `argv` with no network, exactly `env`, and the scratch folder as its directory."""
        confined = self.confine(argv, mounts)
        return ProcessTree(confined, env, cwd=mounts.scratch, limits=limits, helpers=self.helpers)

    def kernel_folders(self, scratch: Path) -> dict[str, Path]:
        """Name the folders in which the tree with this scratch folder keeps what it compiles."""
        return {MLX: scratch / "mlx", CUDA: scratch / ".nv"}

    def logged_denials(self, seconds: float) -> list[str] | None:
        """Return what the system's log says was denied lately, or None if it keeps no such log."""
        return None

    @abstractmethod
    def confine(self, argv: Sequence[str], mounts: Mounts) -> list[str]:
        """Return the command that runs `argv` confined.

        Raises FileNotFoundError if a tool is missing.
        """

    @abstractmethod
    def system_paths(self) -> list[Path]:
        """List what every process in this sandbox can read."""


class Unconfined(Sandbox):
    """For our own code alone: the self-test's control, and the client of a server at a URL."""

    name = "no sandbox"
    remedy = "Check that this Python can start itself."

    def confine(self, argv: Sequence[str], mounts: Mounts) -> list[str]:
        return list(argv)

    def system_paths(self) -> list[Path]:
        return []
