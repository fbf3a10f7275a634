"""Reads what BASE and HEAD name, and copies its files out, so that no work tree is touched."""

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from mlx_referee.errors import UsageError
from mlx_referee.isolation.git import Repository, run_git
from mlx_referee.storage import trees

MAX_FOLDER_BYTES, MAX_FILES = 4e9, 200_000
_PIN = r"[A-Za-z0-9][\w.-]*(?:\[[\w.,-]+\])?==[\w.+!]+"


@dataclass(frozen=True)
class Pins:
    given: str
    requirements: tuple[str, ...]


@dataclass(frozen=True)
class Folder:
    given: str
    path: Path


@dataclass(frozen=True)
class Ref:
    """`path` is the project's folder in the work tree, which may lie below the repository's."""

    given: str
    path: Path
    repository: Repository
    commit: str


Source = Pins | Folder | Ref


def is_project(folder: Path) -> bool:
    return (folder / "pyproject.toml").is_file() or (folder / "setup.py").is_file()


def read_source(given: str, name: str, repo: Path) -> Source:
    """Find out what a side is. `name` is BASE or HEAD."""
    folder, repository = Path(os.path.expanduser(given)), Repository.holding(repo)  # noqa: PTH111
    commit = repository and _commit(repository, given)
    if given and os.path.isdir(folder):  # noqa: PTH112 - Path raises for a name that is too long
        if commit:
            raise UsageError(
                f"{name} {given}: is both a folder and a git ref. Write ./{given} for the folder,"
                f" or {commit[:12]} for the commit."
            )
        return Folder(given, folder.resolve())
    if repository and commit:
        inward = [repo.resolve(), *repo.resolve().parents]
        within = (path for path in inward if path.is_relative_to(repository.root))
        return Ref(given, next(filter(is_project, within), repository.root), repository, commit)
    if "==" in given:
        return Pins(given, _requirements(given, name))
    where = (
        f"a git ref of {repository.root}. If it is on a remote, fetch it first"
        if repository
        else f"a git ref, since {repo} is not in a repository. Name one with --repo"
    )
    raise UsageError(f"{name} {given}: is not a folder, a pin such as mlx-lm==0.32.2, or {where}.")


def _commit(repository: Repository, ref: str) -> str | None:
    """Resolve a ref. A...B is the commit where the two parted."""
    if "..." not in ref:
        return repository.resolve(ref)
    one, other = (repository.resolve(end or "HEAD") for end in ref.split("...", 1))
    return repository.ask("merge-base", one, other) if one and other else None


def _requirements(given: str, name: str) -> tuple[str, ...]:
    text = re.sub(r"\s*==\s*", "==", given)
    if re.sub(_PIN, "", text, flags=re.ASCII).strip(", \t\r\n"):
        raise UsageError(
            f"{name} {given}: give each package one exact version, with commas between them, as in"
            " mlx-lm==0.32.2,mlx==0.32.5."
        )
    return tuple(re.findall(_PIN, text, re.ASCII))


def copy_out(source: Folder | Ref, target: Path) -> Path:
    """Put the side's files in `target`, and return the project's folder there."""
    if isinstance(source, Folder):
        _copy_folder(source.path, target)
        return target
    root = source.repository.root
    _clone(root, source.commit, target)
    run_git(target, "checkout", "--quiet", "--detach", source.commit)
    if (target / ".gitmodules").exists():
        if origin := source.repository.ask("remote", "get-url", "origin"):
            run_git(
                target, "remote", "set-url", "origin", origin
            )  # their addresses may be relative
        run_git(target, "submodule", "--quiet", "update", "--init", "--recursive")
    return target / source.path.relative_to(root)


def _clone(root: Path, commit: str, target: Path) -> None:
    """Make a real repository, since many builds read their version from git."""
    run_git(target.parent, "clone", "--quiet", "--shared", "--no-checkout", str(root), str(target))
    if Repository(target, "").resolve(commit) is None:  # a shallow clone shares no objects
        run_git(target, "fetch", "--quiet", "--update-shallow", "origin", commit)


def _copy_folder(folder: Path, target: Path) -> None:
    repository = Repository.holding(folder)
    built = is_project(folder)
    names = _listed(folder, _ignored(folder) if built else set())
    if built and repository and not repository.prefix and (head := repository.resolve("HEAD")):
        _clone(folder, head, target)
        run_git(target, "reset", "--quiet", head)
    target.mkdir(exist_ok=True)
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(folder / name, target / name, follow_symlinks=False)


def _ignored(folder: Path) -> set[Path]:
    """List what git ignores: old builds and models, of which a new build needs none."""
    flags = ("--others", "--ignored", "--exclude-standard", "--directory", "-z")
    listing = Repository(folder, "").ask("ls-files", *flags) or ""
    return {folder / name for name in listing.split("\0") if name}


def _listed(folder: Path, ignored: set[Path]) -> list[Path]:
    names, size, pending = [], 0, [folder]
    while pending:
        for path in pending.pop().iterdir():
            if path.name in trees.LITTER or path in ignored:
                continue
            if path.is_symlink() or path.is_file():
                names.append(path.relative_to(folder))
                size += path.lstat().st_size
            elif path.is_dir() and not (path / "pyvenv.cfg").exists():
                pending.append(path)
        if size > MAX_FOLDER_BYTES or len(names) > MAX_FILES:
            raise UsageError(
                f"{folder}: holds over {MAX_FOLDER_BYTES / 1e9:g} GB or {MAX_FILES:,} files. Name"
                " the engine's own folder, and keep models out of it."
            )
    return sorted(names)


def content_digest(folder: Path) -> str:
    """Identify a folder that `copy_out` has just filled."""
    paths = {str(name): folder / name for name in _listed(folder, set())}
    return trees.digest_of(
        {
            name: str(path.readlink()) if path.is_symlink() else trees.file_sha256(path)
            for name, path in paths.items()
        }
    )
