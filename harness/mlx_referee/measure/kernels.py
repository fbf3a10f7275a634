"""Keeps the kernels that an engine's workers compiled, so that later workers need not.

Each worker gets a copy in its own folders. What it adds is kept only if `keep` is called.
"""

import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from mlx_referee.formats.types import Side
from mlx_referee.measure.engine import Engine
from mlx_referee.storage import kernel_archives
from mlx_referee.storage.cache import temporary_folder
from mlx_referee.storage.digests import known_sha256
from mlx_referee.storage.kernel_archives import KernelFolders
from mlx_referee.storage.trees import digest_of

Owner = tuple[Side, Path]


def owner_of(engine: Engine) -> Owner:
    """A rival shares the baseline's side, and two sides of a comparison can share code."""
    return engine.side, engine.code


@dataclass(frozen=True)
class KernelCache:
    """With no fields it keeps nothing, and every worker compiles for itself."""

    folder: Path | None = None
    """It has an archive for each engine, and dies with the run."""
    lasting: Mapping[Owner, Path] = field(default_factory=dict)
    """The archives that outlive the run, of the engines that are trusted with one."""
    shared: Path | None = None
    """The baseline's lasting archive, if every engine is to get a copy."""

    def awaits(self, engine: Engine) -> bool:
        """Say whether this run has yet to keep the kernels of one of the engine's workers."""
        archive = self._of_this_run(engine)
        return archive is not None and not archive.exists()

    def has_any_for(self, engine: Engine) -> bool:
        """Say whether an earlier run has left kernels that the engine's workers get."""
        archives = (self.lasting.get(owner_of(engine)), self.shared)
        return any(each.exists() for each in archives if each)

    def has_mark(self, engine: Engine, mark: str) -> bool:
        """Say whether the engine's lasting kernels have those that were kept with this mark."""
        return kernel_archives.has_mark(self.lasting[owner_of(engine)], mark)

    def give(self, engine: Engine, folders: KernelFolders, most_bytes: float) -> None:
        archives = [self._of_this_run(engine), self.lasting.get(owner_of(engine)), self.shared]
        kernel_archives.unpack([each for each in archives if each], folders, most_bytes)

    def keep(self, engine: Engine, folders: KernelFolders, most_bytes: float) -> None:
        """Keep those of a worker that is at rest, and has seen only public data."""
        lasting = self.lasting.get(owner_of(engine))
        if lasting is not None:
            beside = [self.shared] if self.shared and self.shared != lasting else []
            kernel_archives.add(lasting, folders, most_bytes, beside)
        # A lasting archive may be dropped at any time, so the run's own has to be whole.
        if of_this_run := self._of_this_run(engine):
            kernel_archives.add(of_this_run, folders, most_bytes)

    def between_runs_only(self) -> "KernelCache":
        """Return a cache that takes no kernels from a submission, and counts none as this run's."""
        return replace(self, folder=None)

    def _of_this_run(self, engine: Engine) -> Path | None:
        if self.folder is None:
            return None
        return self.folder / digest_of([engine.side, str(engine.code)])


@contextmanager
def with_a_run_folder(kernels: KernelCache) -> Iterator[KernelCache]:
    """Have every engine's kernels kept until the block ends."""
    if kernels.folder is not None:
        yield kernels
        return
    with temporary_folder() as folder:
        yield replace(kernels, folder=folder)


def compiler_identity(import_path: Sequence[Path], device_name: str) -> list[object]:
    """Identify the build of MLX that a worker would import, and what that compiles for."""
    libraries: list[Path] = []
    for folder in import_path:
        libraries = libraries or sorted(folder.glob("mlx/core*.so"))
    if libraries:
        libraries += sorted(libraries[0].parent.glob("lib/*mlx*.*"))
    digests = [known_sha256(library) for library in libraries if library.is_file()]
    return [digests, device_name, platform.platform()]
