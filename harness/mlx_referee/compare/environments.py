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
from mlx_referee.compare.servers.engines import SERVERS, ServerEngine, own_server, shipped_server
from mlx_referee.compare.sides import FolderSource, Pins, Ref, Source, is_project
from mlx_referee.errors import Code, RunError, UsageError
from mlx_referee.formats import engine_file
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
_SHIPPED_IMPORTS = {
    "mlx-lm": frozenset({"mlx_lm", "mlx"}),
    "transformers": frozenset({"transformers", "torch"}),
}
_BUILD_VARIABLE = r"CC|CXX|(C|CPP|CXX|LD|CUDA|RUST)FLAGS|(CMAKE|SKBUILD)_.*|PIP_CONFIG_SETTINGS"
_MLX_BACKEND = r"mlx-(cpu|metal|cuda.*)"
_FIRST_MLX_WITH_A_BACKEND = (0, 26, 5)
"""An earlier release is a single package, with its backend inside."""
_BY_ADDRESS = re.compile(r"[^;@]*@(?!.*;.*\bextra\s*==)")
"""A requirement such as `name @ file:///path`, unless only an extra needs it."""

NamedEngine = Path | str | ServerEngine


@dataclass(frozen=True)
class Recipe:
    """What a side is made from. `engine` is a runtime.py's folder, one of ENGINES, or a server."""

    side: Side
    source: Source
    engine: NamedEngine
    engine_places: Sequence[Path] = ()
    """Where the engine's folder may lie within a side's files. The first that it has counts."""


@dataclass(frozen=True, kw_only=True)
class _SideFiles:
    """`copy` has all of a side's files, and `tree` is the project's folder."""

    source: FolderSource | Ref
    copy: Path
    tree: Path


def read_engine(given: str, flag: str) -> NamedEngine:
    name = given.lower().replace("_", "-")
    if name in ENGINES:
        return name
    if name in SERVERS:
        return shipped_server(name)
    folder = expand_home(given)
    if os.path.isfile(folder / "runtime.py"):  # noqa: PTH113 - Path raises for too long a name
        return folder.absolute()  # not resolved: a link on the way may be a side's own
    if os.path.isfile(folder / engine_file.FILE_NAME):  # noqa: PTH113
        return own_server(given, folder.absolute())
    raise UsageError(
        f"{flag} {given}: is not {', '.join((*ENGINES, *SERVERS))}, nor a folder with a runtime.py"
        f" or an {engine_file.FILE_NAME}."
    )


def engine_places(engine: NamedEngine, sources: Iterable[Source]) -> list[Path]:
    """Find an engine that is part of the code under test. Each side then uses its own copy.

    Each link on the way gives a further place, since a side may lack it or lead on in its own way.
    """
    if not isinstance(engine, Path):
        return []
    places = []
    homes = [source.path for source in sources if isinstance(source, FolderSource | Ref)]
    for path in spellings(engine):
        holders = [home for home in homes if path.is_relative_to(home)]
        if holders and ".." not in path.parts:
            innermost = max(holders)  # one side's folder may hold the other's
            places.append(path.relative_to(innermost))
    return places


def engine_imports(engine: NamedEngine) -> frozenset[str]:
    if isinstance(engine, ServerEngine):
        return _SHIPPED_IMPORTS["mlx-lm"]
    if isinstance(engine, str):
        return _SHIPPED_IMPORTS[engine]
    return imported_by(engine.glob("*.py"))


def _shipped(engine: str) -> Path:
    return PACKAGE / "worker/engines" / ENGINES[engine]


def prepare_side(recipe: Recipe, folder: Path, progress: Progress, left_out: LeftOut) -> Engine:
    """Fill `folder` with a side's code. The engine still needs weights.

    Raises RunError if its build fails, and UsageError if a package that it needs has no wheel.
    """
    name = COMPARED_SIDES[recipe.side]
    source = recipe.source
    assert not isinstance(recipe.engine, ServerEngine)
    shipped = recipe.engine if isinstance(recipe.engine, str) else ""
    engine = Engine(side=recipe.side, code=folder / "engine", weights=folder, shipped=shipped)
    folder.mkdir()
    try:
        with blaming(engine):
            if isinstance(source, Pins):
                engine = _with_pins(engine, source.requirements, folder, progress)
            elif isinstance(source, FolderSource | Ref):
                copy = folder / "source"
                tree = copy_out(source, copy, progress, left_out)
                files = _SideFiles(source=source, copy=copy, tree=tree)
                engine = _with_files(engine, recipe, files, progress)
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None
    except GitError as error:  # git knows the commit, so the side is named rightly
        raise RunError(Code.ENVIRONMENT_BROKEN, f"{name}: {error}") from None
    if not engine.code.exists():
        _copy_engine(recipe.engine, engine.code, progress, left_out)
    _require_torch(engine, name, where="that side")
    return engine


def prepare_reference(engine: Path | str, base: Engine, folder: Path, progress: Progress) -> Engine:
    """Make the third engine. It may import BASE's packages, which are trusted."""
    shipped = engine if isinstance(engine, str) else ""
    reference = Engine(
        side="baseline", code=folder, weights=folder, shipped=shipped, packages=base.packages
    )
    _copy_engine(engine, folder, progress, LeftOut())
    _require_torch(reference, "--reference", where="BASE")
    return reference


def import_path(engine: Engine) -> list[Path]:
    return [*engine.packages, *library_paths()]


def _require_torch(engine: Engine, name: str, where: str) -> None:
    if engine.shipped == "transformers" and "torch" not in _found_by_a_worker(engine.packages):
        raise UsageError(
            f"{name}: the transformers engine needs PyTorch. Add a pin such as torch==2.13.0 to"
            f" {where}, or run `pip install '.[transformers]'` in the referee's repository."
        )


def _copy_engine(engine: Path | str, target: Path, progress: Progress, left_out: LeftOut) -> None:
    if isinstance(engine, str):
        target.mkdir()
        (target / "runtime.py").write_bytes(_shipped(engine).read_bytes())
    else:
        copy_folder(engine, target, progress, left_out)


def _with_pins(engine: Engine, pins: Sequence[str], folder: Path, progress: Progress) -> Engine:
    layer = _wheels(
        needs=pins, named=pins, side=engine.side, uncached=folder / "wheels", progress=progress
    )
    modules = _modules(layer, packages={_package_name(pin) for pin in pins})
    return replace(engine, packages=(layer,), modules=modules)


def _with_files(engine: Engine, recipe: Recipe, files: _SideFiles, progress: Progress) -> Engine:
    """Give an engine a side's code, and the side's own runtime.py if it has one."""
    place = _own_engine_place(recipe, files.tree)
    own_code = (files.tree / place).resolve() if place else None
    if is_project(files.tree):
        engine = _with_a_build(engine, files, progress)
    else:
        engine = _with_plain_modules(engine, files, engine_imports(own_code or recipe.engine))
    if place is None or own_code is None:
        return engine
    progress.note(f"{COMPARED_SIDES[engine.side]} runs its own {place / 'runtime.py'}.")
    return replace(
        engine,
        code=own_code,
        packages=(*engine.packages, own_code),
        modules=engine.modules | {"runtime"},
    )


def _own_engine_place(recipe: Recipe, tree: Path) -> Path | None:
    for place in recipe.engine_places:
        if (tree / place / "runtime.py").is_file():
            return place
    return None


def _with_a_build(engine: Engine, files: _SideFiles, progress: Progress) -> Engine:
    """Build a side's project, and install what that needs."""

    def build(target: Path) -> None:
        name = COMPARED_SIDES[engine.side]
        progress.stage(f"Building {name}. A build runs its code outside the sandbox")
        build_project(files.tree, target)

    commit = files.source.commit if isinstance(files.source, Ref) else None
    content = [commit, str(files.tree.relative_to(files.copy)), content_digest(files.copy)]
    built = _layer(
        identity=["build", content, build_settings()],
        fill=build,
        needs=_build_needs(files.tree),
        uncached=files.copy.with_name("built"),
    )
    projects = metadata.distributions(path=[str(built)])
    wheels = _wheels(
        needs=sorted(need for project in projects for need in project.requires or ()),
        named=(),
        side=engine.side,
        uncached=files.copy.with_name("wheels"),
        progress=progress,
    )
    modules = _modules(built, packages=_versions_in([built]))
    return replace(engine, packages=(built, wheels), modules=modules)


def _with_plain_modules(engine: Engine, files: _SideFiles, imports: frozenset[str]) -> Engine:
    """Put a side that has nothing to build on the import path. `imports` are the engine's."""
    roots = import_roots(files.tree, imports)
    modules = frozenset(module for root in roots for module in modules_in(root))
    if not modules:
        raise UsageError(
            f"{files.source.given} has no pyproject.toml and no Python module. Name the folder that"
            " holds the library."
        )
    return replace(engine, packages=roots, modules=modules)


def build_settings() -> dict[str, str]:
    """Return the variables that affect a build, so that one with other flags is not reused."""
    return {key: value for key, value in os.environ.items() if re.fullmatch(_BUILD_VARIABLE, key)}


def _build_needs(tree: Path) -> list[str]:
    """List what a build requires. A malformed pyproject.toml is left for pip to report."""
    try:
        settings = tomllib.loads((tree / "pyproject.toml").read_text("utf-8"))
        return [str(need) for need in settings["build-system"]["requires"]]
    except (OSError, ValueError, KeyError, TypeError):
        return []


def _layer(
    *, identity: object, fill: Callable[[Path], None], needs: Iterable[str], uncached: Path
) -> Path:
    """Return a folder of packages. What is at an address can change, so that is never cached."""
    if _by_address(needs):
        fill(uncached)
        return uncached
    return cached_packages(identity, fill)


def _by_address(needs: Iterable[str]) -> list[str]:
    return [need for need in needs if _BY_ADDRESS.match(need)]


def _wheels(
    *, needs: Sequence[str], named: Sequence[str], side: Side, uncached: Path, progress: Progress
) -> Path:
    """Install the `named` pins, and whatever of `needs` the referee's environment has not."""
    environment = _found_by_a_worker()

    def install(target: Path) -> None:
        target.mkdir()
        if needs:
            progress.stage(f"Installing the packages of {COMPARED_SIDES[side]}")
            _install(target, needs=needs, named=named, environment=environment)

    identity = ["wheels", sorted(needs), sorted(named), environment]
    return _layer(identity=identity, fill=install, needs=needs, uncached=uncached)


def _install(
    target: Path, *, needs: Sequence[str], named: Sequence[str], environment: Collection[str]
) -> None:
    """`environment` names the packages that the referee's own environment has."""
    # pip takes an installed package for one at an address, if their versions are the same.
    addressed = _by_address(needs)
    pins = {_package_name(pin): pin for pin in named}
    for item in _lacking(needs, scratch=target):
        package = _package_name(item["metadata"]["name"])
        if not item["is_direct"]:
            pins[package] = f"{package}=={item['metadata']['version']}"
        elif package not in {_package_name(need) for need in addressed}:
            addressed.append(f"{package} @ {_address(item['download_info'])}")
    # MLX finds its backend, and CUDA's libraries, only in the folder that it is in itself.
    mlx = pins.pop("mlx", None)
    if mlx:
        version = mlx.partition("==")[2]
        backends = _mlx_backends(pins)
        if not backends and _has_its_backend_apart(version):
            backends = _mlx_backends(environment)
        backend_pins = [f"{backend}=={version}" for backend in backends]
        run_pip("--target", str(target), mlx, *backend_pins)
    present = _versions_in([target])
    rest = [pin for package, pin in pins.items() if package not in present]
    if rest or addressed:
        flags = ["--no-deps", *_cache_flags(addressed), "--target", str(target)]
        run_pip(*flags, "--", *rest, *addressed)


def _has_its_backend_apart(mlx_version: str) -> bool:
    release = tuple(int(number) for number in re.findall(r"\d+", mlx_version)[:3])
    return release >= _FIRST_MLX_WITH_A_BACKEND


def _mlx_backends(packages: Iterable[str]) -> list[str]:
    return [package for package in packages if re.fullmatch(_MLX_BACKEND, package)]


def _cache_flags(addressed: Sequence[str]) -> list[str]:
    """Turn pip's cache off for packages at an address, since it keeps a build by its address."""
    return ["--no-cache-dir"] if addressed else []


def _lacking(needs: Sequence[str], scratch: Path) -> list[dict[str, Any]]:
    """Ask pip what it would install into the referee's environment."""
    report = scratch / "report.json"
    flags = ["--dry-run", *_cache_flags(_by_address(needs)), "--report", str(report)]
    run_pip(*flags, "--", *needs)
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


def _found_by_a_worker(layers: Sequence[Path] = ()) -> dict[str, str]:
    """Return each package's version, with `layers` before the referee's environment."""
    return _versions_in([*layers, *library_paths()])


def _versions_in(folders: Sequence[Path]) -> dict[str, str]:
    """Return each package's version in the first of these folders that has it."""
    found = metadata.distributions(path=[str(folder) for folder in reversed(folders)])
    return {_package_name(each.name): each.version for each in found if each.name}


def _modules(layer: Path, *, packages: Collection[str]) -> frozenset[str]:
    """Name the top-level modules that these packages put in a layer."""
    names = set()
    for distribution in metadata.distributions(path=[str(layer)]):
        if _package_name(distribution.name) not in packages:
            continue
        for file in distribution.files or ():
            if file.suffix in (".py", ".so"):
                names.add(file.parts[0].partition(".")[0])
    modules = frozenset(name for name in names if name.isidentifier())
    if not modules:
        raise UsageError("it installs no Python module, so no engine could import it.")
    return modules


def _package_name(requirement: str) -> str:
    """Return a requirement's package, spelled as an index does."""
    name = re.split(r"[^\w.-]", requirement)[0]
    return re.sub(r"[-_.]+", "-", name).lower()
