"""Chooses where each side's kernels are kept between comparisons, by the code that makes them."""

import re
from pathlib import Path

from mlx_referee.compare.environments import import_path
from mlx_referee.formats.comparison import ModelRecord
from mlx_referee.measure.engine import Contenders, Engine
from mlx_referee.measure.kernels import KernelCache, compiler_identity, owner_of
from mlx_referee.storage.cache import cache_area
from mlx_referee.storage.digests import known_sha256
from mlx_referee.storage.kernel_archives import lasting_archive
from mlx_referee.storage.trees import content_digest

_BAD_KERNEL = re.compile(
    r"Could not load C\+\+ shared library|Failed to load compiled|There is no kernel named"
    r"|cuModuleGetFunction"
)


def kept_kernels(engines: Contenders, device_name: str) -> KernelCache:
    """HEAD gets BASE's kernels too, if it has the same maker. It never adds to them."""
    base = engines.baseline
    head = engines.candidate
    base_maker = _maker(base, device_name)
    head_maker = _maker(head, device_name)
    of_base = lasting_archive(["BASE", base_maker])
    of_head = lasting_archive(["HEAD", head_maker, _code_identity(head)])
    return KernelCache(
        lasting={owner_of(base): of_base, owner_of(head): of_head},
        shared=of_base if head_maker == base_maker else None,
    )


def blames_a_kernel(record: ModelRecord) -> bool:
    """Say whether a side crashed as MLX loaded a kernel, which may have been kept half written."""
    accounts = [text for each in record.findings for text in (each.base, each.head)]
    accounts += [record.trouble.detail] if record.trouble else []
    return any(_BAD_KERNEL.search(account) for account in accounts)


def _maker(engine: Engine, device_name: str) -> list[object]:
    """Under a shipped engine only MLX makes kernels, and it names each by what it computes."""
    compiler = compiler_identity(import_path(engine), device_name)
    return [compiler, engine.shipped or _code_identity(engine)]


def _code_identity(engine: Engine) -> list[str]:
    return [_folder_identity(folder) for folder in (engine.code, *engine.packages)]


def _folder_identity(folder: Path) -> str:
    """The cache has named a folder of packages by what is in it."""
    if folder.is_relative_to(cache_area("packages")):
        return str(folder)
    return content_digest(folder, known_sha256)
