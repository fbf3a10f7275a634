"""Keeps the kernels that an engine's first worker compiled, so that its later ones need not."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from mlx_referee.measure.engine import Engine
from mlx_referee.storage import trees
from mlx_referee.storage.cache import temporary_folder

KERNEL_FOLDERS = ("mlx", ".nv")
"""Where in a worker's scratch folder MLX and CUDA keep what they have compiled."""


@dataclass(frozen=True)
class KernelCache:
    """With no `folder` it keeps nothing, and every worker compiles for itself."""

    folder: Path | None = None

    def awaits(self, engine: Engine) -> bool:
        """Say whether the engine's next worker is the one whose kernels will be kept."""
        place = self._place(engine)
        return place is not None and not place.exists()

    def give(self, engine: Engine, scratch: Path) -> None:
        place = self._place(engine)
        if place is not None and place.exists():
            trees.copy_files(place, trees.list_files(place, math.inf), scratch)

    def keep(self, engine: Engine, scratch: Path, most_bytes: float) -> None:
        """Copy them from a worker that is frozen, and has seen only public data."""
        place = self._place(engine)
        if place is None:
            return
        place.mkdir()
        for name in KERNEL_FOLDERS:
            source = scratch / name
            if source.is_dir() and not source.is_symlink():
                with suppress(trees.TreeError, OSError):  # then each worker compiles its own
                    trees.copy_files(source, trees.list_files(source, most_bytes), place / name)

    def _place(self, engine: Engine) -> Path | None:
        """A rival shares the baseline's side, and two sides of a comparison can share code."""
        if self.folder is None:
            return None
        return self.folder / trees.digest_of([engine.side, str(engine.code)])


@contextmanager
def temporary_kernel_cache(wanted: bool) -> Iterator[KernelCache]:
    if not wanted:
        yield KernelCache()
        return
    with temporary_folder() as folder:
        yield KernelCache(folder)
