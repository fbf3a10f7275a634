"""Says where a worker's modules really came from, and their versions."""

import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

_LIBRARIES = ("mlx_lm", "mlx", "torch")
"""Their versions matter even to a side that does not bring them."""


def describe_imports(folders: Sequence[str], modules: Sequence[str]) -> list[dict[str, Any]]:
    """Describe those of `modules` that are loaded. Each should lie within `folders`."""
    files: dict[str, list[Path]] = {name: [] for name in (*modules, *_LIBRARIES)}
    for name, module in list(sys.modules.items()):
        if (top := name.partition(".")[0]) in files and (file := _attribute(module, "__file__")):
            files[top] += [Path(file)] if Path(file).is_absolute() else []
    return [
        {
            "module": name,
            "version": _version(name),
            "own": all(any(map(path.is_relative_to, folders)) for path in paths),
        }
        for name, paths in files.items()
        if paths
    ]


def _version(name: str) -> str:
    """Prefer what the loaded code says of itself. MLX says it in mlx.core."""
    for holder in (name, f"{name}.core"):
        if version := _attribute(sys.modules.get(holder), "__version__"):
            return version
    return next((each.version for each in metadata.distributions(name=name)), "")


def _attribute(module: object, name: str) -> str:
    """Read it from the module's dictionary, since a lazy module imports more when it is asked."""
    value = getattr(module, "__dict__", {}).get(name)
    return str(value) if isinstance(value, str) else ""
