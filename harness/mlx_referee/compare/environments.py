"""Gives each side packages of its own, in cached folders that come before the referee's.

A side holds only what it names and what the referee's environment cannot give it. So two sides
differ in nothing else, and a second comparison installs nothing.
"""

import json
import os
import re
import tomllib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from mlx_referee.compare.copies import LeftOut, copy_folder, copy_out
from mlx_referee.compare.layouts import import_roots, imported_by, modules_in
from mlx_referee.compare.links import spellings
from mlx_referee.compare.sides import Pins, Ref, Source, is_project
from mlx_referee.errors import Code, RunError, UsageError
from mlx_referee.formats.types import COMPARED_SIDES, Side
from mlx_referee.isolation.git import GitError
from mlx_referee.isolation.interpreter import library_paths
from mlx_referee.measure.engine import Engine, blaming
from mlx_referee.progress import Progress
from mlx_referee.services.packages import build_project, cached_packages, run_pip
from mlx_referee.storage.bundled import PACKAGE
from mlx_referee.storage.files import expand_home
from mlx_referee.storage.trees import content_digest

ENGINES = {"mlx-lm": "mlx_lm_runtime.py", "transformers": "transformers_runtime.py"}
_BUILD_VARIABLE = r"CC|CXX|(C|CPP|CXX|LD|CUDA|RUST)FLAGS|(CMAKE|SKBUILD)_.*|PIP_CONFIG_SETTINGS"
_MLX_BACKEND = r"mlx-(cpu|metal|cuda.*)"
_BY_ADDRESS = re.compile(r"[^;@]*@(?!.*;.*\bextra\s*==)")
"""A requirement such as `name @ file:///path`, unless only an extra needs it."""


@dataclass(frozen=True)
class Recipe:
    """What a side is made from. `engine` is a folder, or one of ENGINES."""

    side: Side
    source: Source
    engine: Path | str
    engine_places: Sequence[Path] = ()
    """Where the engine's folder may lie within a side's files. The first that it has counts."""


def read_engine(given: str, flag: str) -> Path | str:
    if given.lower().replace("_", "-") in ENGINES:
        return given.lower().replace("_", "-")
    folder = expand_home(given)
    if not os.path.isfile(folder / "runtime.py"):  # noqa: PTH113 - Path raises for too long a name
        raise UsageError(
            f"{flag} {given}: is not {' or '.join(ENGINES)}, nor a folder with a runtime.py."
        )
    return folder.absolute()  # not resolved: a link on the way may be a side's own


def engine_places(engine: Path | str, sources: Iterable[Source]) -> list[Path]:
    """Find an engine that is part of the code under test. Each side then uses its own copy.

    Each link on the way gives a further place, since a side may lack it or lead on in its own way.
    """
    if isinstance(engine, str):
        return []
    places = []
    homes = [source.path for source in sources if not isinstance(source, Pins)]
    for path in spellings(engine):
        holders = [home for home in homes if path.is_relative_to(home)]
        if holders and ".." not in path.parts:
            places.append(path.relative_to(max(holders)))  # the inner one, if one holds the other
    return places


def engine_imports(engine: Path | str) -> frozenset[str]:
    return imported_by([_shipped(engine)] if isinstance(engine, str) else engine.glob("*.py"))


def _shipped(engine: str) -> Path:
    return PACKAGE / "worker/engines" / ENGINES[engine]


def prepare_side(recipe: Recipe, folder: Path, progress: Progress, left_out: LeftOut) -> Engine:
    """Fill `folder` with a side's code. The engine still needs weights.

    Raises RunError if its build fails, and UsageError if a package that it needs has no wheel.
    """
    name, source = COMPARED_SIDES[recipe.side], recipe.source
    engine = Engine(recipe.side, folder / "engine", weights=folder)
    folder.mkdir()
    try:
        with blaming(engine):
            if isinstance(source, Pins):
                engine = _with_pins(engine, source.requirements, folder, progress)
            else:
                copy = folder / "source"
                tree = copy_out(source, copy, progress, left_out)
                engine = _with_files(engine, recipe, copy, tree, progress)
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None
    except GitError as error:  # git knows the commit, so the side is named rightly
        raise RunError(Code.ENVIRONMENT_BROKEN, f"{name}: {error}") from None
    if not engine.code.exists():
        _copy_engine(recipe.engine, engine.code, progress, left_out)
    if recipe.engine == "transformers" and "torch" not in _installed(engine.packages):
        raise UsageError(
            f"{name}: the transformers engine needs PyTorch. Run `pip install"
            " 'mlx-referee[transformers]'`, or add a pin such as torch==2.13.0 to that side."
        )
    return engine


def _copy_engine(engine: Path | str, target: Path, progress: Progress, left_out: LeftOut) -> None:
    if isinstance(engine, str):
        target.mkdir()
        (target / "runtime.py").write_bytes(_shipped(engine).read_bytes())
    else:
        copy_folder(engine, target, progress, left_out)


def _with_pins(engine: Engine, pins: Sequence[str], folder: Path, progress: Progress) -> Engine:
    layer = _wheels(pins, pins, COMPARED_SIDES[engine.side], folder / "wheels", progress)
    return replace(engine, packages=(layer,), modules=_modules(layer, set(map(_name, pins))))


def _with_files(
    engine: Engine, recipe: Recipe, copy: Path, tree: Path, progress: Progress
) -> Engine:
    """`copy` has all of the side's files, and `tree` is the project's folder."""
    name, source = COMPARED_SIDES[engine.side], recipe.source

    def build(target: Path) -> None:
        progress.stage(f"Building {name}. A build runs its code outside the sandbox")
        build_project(tree, target)

    place = next((each for each in recipe.engine_places if _holds_an_engine(tree / each)), None)
    own_code = (tree / place).resolve() if place else None
    if is_project(tree):
        commit = source.commit if isinstance(source, Ref) else None
        files = [commit, str(tree.relative_to(copy)), content_digest(copy)]
        identity = ["build", files, _build_settings()]
        built = _layer(identity, build, _build_needs(tree), copy.with_name("built"))
        projects = list(metadata.distributions(path=[str(built)]))
        needs = sorted(need for project in projects for need in project.requires or ())
        wheels = _wheels(needs, (), name, copy.with_name("wheels"), progress)
        packages: tuple[Path, ...] = built, wheels
        engine = replace(
            engine, packages=packages, modules=_modules(built, _installed([built], alone=True))
        )
    else:
        roots = import_roots(tree, engine_imports(own_code or recipe.engine))
        modules = {module for root in roots for module in modules_in(root)}
        if not modules:
            raise UsageError(
                f"{source.given} has no pyproject.toml and no Python module. Name the folder that"
                " holds the library."
            )
        engine = replace(engine, packages=roots, modules=frozenset(modules))
    if place and own_code:
        progress.note(f"{name} runs its own {place / 'runtime.py'}.")
        packages = (*engine.packages, own_code)
        return replace(
            engine, code=own_code, packages=packages, modules=engine.modules | {"runtime"}
        )
    return engine


def _holds_an_engine(folder: Path) -> bool:
    return (folder / "runtime.py").is_file()


def _build_settings() -> dict[str, str]:
    """A side that was built with other flags is not to be compared with one that is built now."""
    return {key: value for key, value in os.environ.items() if re.fullmatch(_BUILD_VARIABLE, key)}


def _build_needs(tree: Path) -> list[str]:
    """If pyproject.toml is malformed, it is pip that says so."""
    try:
        settings = tomllib.loads((tree / "pyproject.toml").read_text("utf-8"))
        return list(map(str, settings["build-system"]["requires"]))
    except (OSError, ValueError, KeyError, TypeError):
        return []


def _layer(
    identity: object, fill: Callable[[Path], None], needs: Iterable[str], uncached: Path
) -> Path:
    """Return a folder of packages. What is at an address can change, so that is never cached."""
    if any(map(_BY_ADDRESS.match, needs)):
        fill(uncached)
        return uncached
    return cached_packages(identity, fill)


def _wheels(
    needs: Sequence[str], named: Sequence[str], name: str, uncached: Path, progress: Progress
) -> Path:
    """Install the `named` pins, and whatever of `needs` the referee's environment has not."""
    ours = _installed()

    def install(target: Path) -> None:
        target.mkdir()
        if not needs:
            return
        progress.stage(f"Installing the packages of {name}")
        # pip takes an installed package for one at an address, if their versions are the same.
        addressed = list(filter(_BY_ADDRESS.match, needs))
        chosen = {_name(pin): pin for pin in named}
        for item in _lacking(needs, target):
            package = _name(item["metadata"]["name"])
            if not item["is_direct"]:
                chosen[package] = f"{package}=={item['metadata']['version']}"
            elif package not in map(_name, addressed):
                addressed.append(f"{package} @ {_address(item['download_info'])}")
        # MLX finds its backend, and CUDA's libraries, only in the folder that it is in itself.
        if mlx := chosen.pop("mlx", None):
            backends = [n for n in chosen if re.fullmatch(_MLX_BACKEND, n)]
            backends = backends or [n for n in ours if re.fullmatch(_MLX_BACKEND, n)]
            version = mlx.partition("==")[2]
            run_pip("--target", str(target), mlx, *(f"{n}=={version}" for n in backends))
        present = _installed([target], alone=True)
        rest = [pin for package, pin in chosen.items() if package not in present]
        if rest or addressed:
            anew = ["--no-cache-dir"] if addressed else []  # pip too caches a build by its address
            run_pip("--no-deps", *anew, "--target", str(target), "--", *rest, *addressed)

    return _layer(["wheels", sorted(needs), sorted(named), ours], install, needs, uncached)


def _lacking(needs: Sequence[str], scratch: Path) -> list[dict[str, Any]]:
    """Ask pip what it would install into the referee's environment."""
    report = scratch / "report.json"
    anew = ["--no-cache-dir"] if any(map(_BY_ADDRESS.match, needs)) else []
    run_pip("--dry-run", *anew, "--report", str(report), "--", *needs)
    items: list[dict[str, Any]] = json.loads(report.read_bytes())["install"]
    report.unlink()
    return items


def _address(download: dict[str, Any]) -> str:
    """Spell out where pip's report says that a package is."""
    address = str(download["url"])
    if version_control := download.get("vcs_info"):
        address = f"{version_control['vcs']}+{address}@{version_control['commit_id']}"
    if folder := download.get("subdirectory"):
        address += f"#subdirectory={folder}"
    return address


def _installed(first: Sequence[Path] = (), alone: bool = False) -> dict[str, str]:
    """Return the versions that a worker would find, if these folders came first or were all."""
    paths = [*first, *([] if alone else library_paths())]
    found = metadata.distributions(path=list(map(str, reversed(paths))))
    return {_name(each.name): each.version for each in found if each.name}


def _modules(layer: Path, packages: Collection[str]) -> frozenset[str]:
    files = [
        file
        for each in metadata.distributions(path=[str(layer)])
        if _name(each.name) in packages
        for file in each.files or ()
        if file.suffix in (".py", ".so")
    ]
    modules = frozenset(filter(str.isidentifier, (f.parts[0].partition(".")[0] for f in files)))
    if not modules:
        raise UsageError("it installs no Python module, so no engine could import it.")
    return modules


def _name(requirement: str) -> str:
    """Return a requirement's package, spelled as an index does."""
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()
