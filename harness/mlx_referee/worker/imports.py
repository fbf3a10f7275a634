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
    descriptions = []
    for name, files in _loaded_files([*modules, *_LIBRARIES]).items():
        if files:
            own = all(_within(file, folders) for file in files)
            descriptions.append({"module": name, "version": _version(name), "own": own})
    return descriptions


def _loaded_files(packages: Sequence[str]) -> dict[str, list[Path]]:
    """List the files that have been imported from each top-level package."""
    files: dict[str, list[Path]] = {package: [] for package in packages}
    for name, module in list(sys.modules.items()):
        package, _, _ = name.partition(".")
        if package in files:
            file = Path(_attribute(module, "__file__"))
            if file.is_absolute():
                files[package].append(file)
    return files


def _within(file: Path, folders: Sequence[str]) -> bool:
    return any(file.is_relative_to(folder) for folder in folders)


def _version(name: str) -> str:
    """Prefer what the loaded code says of itself. MLX says it in mlx.core."""
    for holder in (name, f"{name}.core"):
        if version := _attribute(sys.modules.get(holder), "__version__"):
            return version
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return ""


def _attribute(module: object, name: str) -> str:
    """Read it from the module's dictionary, since a lazy module imports more when it is asked."""
    value = getattr(module, "__dict__", {}).get(name)
    return str(value) if isinstance(value, str) else ""
