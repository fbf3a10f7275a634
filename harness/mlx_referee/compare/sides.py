"""Reads what BASE and HEAD name: a git ref, a folder, pins, or a server's program or URL."""

import os
import re
import shlex
from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path

from mlx_referee.compare.layouts import modules_in
from mlx_referee.compare.servers.addresses import is_url, read_url
from mlx_referee.errors import UsageError
from mlx_referee.isolation.git import Repository
from mlx_referee.storage.files import expand_home

_PIN = r"[A-Za-z0-9][\w.-]*(?:\[[\w.,-]+\])?==[\w.+!]+"


@dataclass(frozen=True)
class Pins:
    given: str
    requirements: tuple[str, ...]


@dataclass(frozen=True)
class FolderSource:
    given: str
    path: Path


@dataclass(frozen=True)
class Ref:
    """`path` is the project's folder in the work tree, which may lie below the repository's."""

    given: str
    path: Path
    repository: Repository
    commit: str


@dataclass(frozen=True)
class Installed:
    """The referee's own environment, with nothing added."""

    given: str = "installed"


@dataclass(frozen=True)
class Program:
    """A side that is the path of a server's program."""

    given: str
    path: Path


@dataclass(frozen=True)
class Url:
    """A side that is the URL of a server which is running."""

    given: str
    address: str


Source = Pins | FolderSource | Ref | Installed | Program | Url


def read_server_source(given: str | None, name: str) -> Program | Url | None:
    """Find out whether a side is a server's program or URL. `name` is BASE or HEAD."""
    if given is None:
        return None
    if is_url(given):
        return Url(given=given, address=read_url(given, name))
    path = expand_home(given)
    if not os.path.isfile(path):  # noqa: PTH113 - Path raises for a name that is too long
        return None
    if os.access(path, os.X_OK):
        return Program(given=given, path=path.resolve())
    if "/" in given or path.suffix:  # or else it may be a ref that shares its name with a file
        raise UsageError(
            f"{name} {given}: is a file that cannot be run. If it is a server's program, run"
            " `chmod +x` on it. A model goes after --model."
        )
    return None


def is_project(folder: Path) -> bool:
    return (folder / "pyproject.toml").is_file() or (folder / "setup.py").is_file()


def read_source(
    given: str, name: str, repo: Path, engine_imports: Set[str] = frozenset()
) -> Source:
    """Find out what a side is. `name` is BASE or HEAD."""
    folder = expand_home(given)
    repository = Repository.holding(repo)
    if given and os.path.isdir(folder):  # noqa: PTH112 - Path raises for a name that is too long
        commit = repository.resolve(given) if repository else None
        if commit:
            raise UsageError(
                f"{name} {given}: is both a folder and a git ref. Write ./{given} for the folder,"
                f" or {commit[:12]} for the commit."
            )
        return FolderSource(given=given, path=folder.resolve())
    commit = _commit(repository, given) if repository else None
    if repository and commit:
        project = _project_folder(repository, repo, engine_imports)
        return Ref(given=given, path=project, repository=repository, commit=commit)
    if given == Installed().given:
        return Installed()
    if "==" in given:
        return Pins(given=given, requirements=_requirements(given, name))
    if repository:
        where = f"a git ref of {repository.root}.{fetch_advice(repository)}"
    else:
        where = f"a git ref, since {repo} is not in a repository. Name one with --repo."
    raise UsageError(
        f"{name} {given}: is not a folder, a server's program or URL, a pin such as"
        f" mlx-lm==0.32.2, or {where}"
    )


def is_shallow(repository: Repository) -> bool:
    return repository.ask("rev-parse", "--is-shallow-repository") == "true"


def fetch_advice(repository: Repository) -> str:
    """Say how to get all of the remote's history, which a plain `git fetch` may not."""
    remote = main_remote(repository)
    if remote is None:
        return " If it is on a remote, add that and fetch it first."
    wanted = shlex.join(["--tags", remote, f"+refs/heads/*:refs/remotes/{remote}/*"])
    if is_shallow(repository):
        command = f"git fetch --unshallow {wanted}"
        return (
            f" That clone is shallow, so fetch the rest: run `{command}` in it. In a workflow, give"
            " actions/checkout `fetch-depth: 0`."
        )
    return f" If it is on a remote, fetch it first: run `git fetch {wanted}` in that clone."


def main_remote(repository: Repository) -> str | None:
    remotes = (repository.ask("remote") or "").split()
    if "origin" in remotes:
        return "origin"
    return remotes[0] if remotes else None


def _project_folder(repository: Repository, repo: Path, engine_imports: Set[str]) -> Path:
    """Find the nearest folder, from `repo` outwards, that a library's code begins at."""
    outwards = [repo.resolve(), *repo.resolve().parents]
    within = [path for path in outwards if path.is_relative_to(repository.root)]
    for folder in within:
        if is_project(folder):
            return folder
    for folder in within:
        provided = engine_imports & modules_in(folder / "src")
        if provided and provided - modules_in(repository.root):
            return folder
    return repository.root


def _commit(repository: Repository, ref: str) -> str | None:
    """Resolve a ref. A...B is the commit where the two parted."""
    if "..." not in ref:
        return _resolve(repository, ref)
    left, _, right = ref.partition("...")
    left_commit = _resolve(repository, left or "HEAD")
    right_commit = _resolve(repository, right or "HEAD")
    if not (left_commit and right_commit):
        return None
    return repository.ask("merge-base", left_commit, right_commit)


def _resolve(repository: Repository, ref: str) -> str | None:
    """As `git switch` does, take the remote's branch if there is no local one of that name."""
    branch = re.split(r"[~^]", ref)[0]
    commit = repository.resolve(ref)
    if commit or not branch or repository.resolve(branch):
        return commit
    remote = main_remote(repository)
    return repository.resolve(f"refs/remotes/{remote}/{ref}") if remote else None


def _requirements(given: str, name: str) -> tuple[str, ...]:
    text = re.sub(r"\s*==\s*", "==", given)
    if re.sub(_PIN, "", text, flags=re.ASCII).strip(", \t\r\n"):
        raise UsageError(
            f"{name} {given}: give each package one exact version, with commas between them, as in"
            " mlx-lm==0.32.2,mlx==0.32.5."
        )
    return tuple(re.findall(_PIN, text, re.ASCII))
