"""Keeps the kernels that an engine's first worker compiled, so that its later ones need not."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from mlx_referee.measure.engine import Bench, Engine
from mlx_referee.storage import trees
from mlx_referee.storage.cache import temporary_folder

B = TypeVar("B", bound=Bench)
KERNEL_FOLDERS = ("mlx", ".nv")
"""Where in a worker's scratch folder MLX and CUDA keep what they have compiled."""


@contextmanager
def keeping_kernels(bench: B) -> Iterator[B]:
    """Yield a bench that keeps kernels, if it is one that should."""
    if bench.kernels is not None or not (bench.reuses_kernels or bench.device != "cpu"):
        yield bench
        return
    with temporary_folder() as folder:
        yield replace(bench, kernels=folder)


def must_compile(bench: Bench, engine: Engine) -> bool:
    """Say whether the engine's next worker is the one whose kernels will be kept."""
    return (kept := _place(bench, engine)) is not None and not kept.exists()


def give_kernels(bench: Bench, engine: Engine, scratch: Path) -> None:
    if (kept := _place(bench, engine)) and kept.exists():
        trees.copy_files(kept, trees.list_files(kept, math.inf), scratch)


def keep_kernels(bench: Bench, engine: Engine, scratch: Path) -> None:
    """Copy them from a worker that is frozen, and has seen only public data."""
    if (kept := _place(bench, engine)) is None:
        return
    kept.mkdir()
    for name in KERNEL_FOLDERS:
        if (source := scratch / name).is_dir() and not source.is_symlink():
            with suppress(trees.TreeError, OSError):  # then each worker compiles its own
                names = trees.list_files(source, bench.limits.scratch_gb * 1e9 / 2)
                trees.copy_files(source, names, kept / name)


def _place(bench: Bench, engine: Engine) -> Path | None:
    """A rival shares the baseline's side, and two sides of a comparison can share their code."""
    return bench.kernels and bench.kernels / trees.digest_of([engine.side, str(engine.code)])
