"""Finds where the modules are in a side that is not built: at its top, or in src/ as well.

A flat library may keep scripts in src/, and those must not hide other modules of their names. So
what is imported decides.
"""

import re
import sys
from collections.abc import Iterable, Set
from pathlib import Path

_IMPORT = re.compile(
    r"^[ \t]*from[ \t]+(\w+)\S*[ \t]+import\b"
    r"|^[ \t]*import[ \t]+([\w., \t]+)"
    r"|\bimport_module\(\s*f?[\"'](\w+)",
    re.MULTILINE,
)


def imported_by(files: Iterable[Path]) -> frozenset[str]:
    """Name the top-level modules that these files import, other than Python's own."""
    names = set()
    for file in files:
        if not file.is_file():
            continue
        source = file.read_text("utf-8-sig", errors="replace")
        for found in _IMPORT.finditer(source):
            listed = "".join(found.groups(default=""))  # only one of the groups matches
            names.update(re.findall(r"(?:^|,)\s*(\w+)", listed))
    return frozenset(names - sys.stdlib_module_names)


def modules_in(folder: Path) -> set[str]:
    """Name the top-level modules and packages that a folder holds."""
    return {path.name.partition(".")[0] for path in folder.glob("*") if _holds_code(path)}


def import_roots(tree: Path, engine_imports: Set[str]) -> tuple[Path, ...]:
    """Return the folders to put on the import path."""
    if _has_src_layout(tree, engine_imports):
        return (tree, tree / "src")
    return (tree,)


def _has_src_layout(tree: Path, engine_imports: Set[str]) -> bool:
    src = tree / "src"
    at_the_top = modules_in(tree)
    in_src = modules_in(src) - at_the_top
    if not in_src or (src / "__init__.py").exists():
        return False
    if engine_imports & in_src or not engine_imports & at_the_top:
        return True
    # The engine may reach a package in src/ through a module at the top.
    packages = {name for name in in_src if (src / name / "__init__.py").exists()}
    if not packages:
        return False
    outside_src = (file for file in tree.rglob("*.py") if not file.is_relative_to(src))
    return bool(packages & imported_by(outside_src))


def _holds_code(path: Path) -> bool:
    if path.name.startswith("."):
        return False
    inside = [path] if path.is_file() else path.rglob("*")
    return any(each.suffix in (".py", ".so") for each in inside)
