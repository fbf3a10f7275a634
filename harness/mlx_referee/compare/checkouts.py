"""Checks a commit out in a new folder, with its submodules, from what is on this machine."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mlx_referee.compare.sides import main_remote
from mlx_referee.errors import Code, RunError
from mlx_referee.isolation.git import GitError, Repository, run_git
from mlx_referee.storage.files import tells_of_a_full_disk

_SUBMODULE_ENTRY = "160000 commit "
"""How a submodule's line begins in `git ls-tree`."""


@dataclass(frozen=True, kw_only=True)
class Submodule:
    name: str
    path: str
    commit: str


def clone(root: Path, commit: str, target: Path) -> None:
    """Make a real repository, since many builds read their version from git."""
    run_git(target.parent, "clone", "--quiet", "--shared", "--no-checkout", str(root), str(target))
    if _repository(target).resolve(commit) is None:  # a shallow clone shares no objects
        run_git(target, "fetch", "--quiet", "--update-shallow", "origin", commit)


def check_out(root: Path, commit: str, target: Path) -> None:
    """Put a commit of the repository at `root` in `target`, and each of its submodules."""
    original = _repository(root)
    clone(root, commit, target)
    remote = main_remote(original)
    if original.ask("config", "--bool", f"remote.{remote}.promisor") == "true":
        _follow_remote(original, target)  # a partial clone gets older files from there
        run_git(target, "config", "remote.origin.promisor", "true")
    # Without --force, git can leave out a file that it cannot read or write, and still succeed.
    run_git(target, "checkout", "--quiet", "--force", "--detach", commit)
    _follow_remote(original, target)  # a submodule's address may be relative to it
    for submodule in _submodules(_repository(target)):
        if local := _local_copy(original, submodule):
            run_git(target, "submodule", "--quiet", "init", "--", submodule.path)
            check_out(local, submodule.commit, target / submodule.path)
        else:
            _fetch(submodule, original, target)


def _repository(root: Path) -> Repository:
    return Repository(root, prefix="")


def _follow_remote(original: Repository, target: Path) -> None:
    """Make the original's remote the copy's origin."""
    remote = main_remote(original)
    if remote is None:
        return
    if address := original.ask("remote", "get-url", remote):
        run_git(target, "remote", "set-url", "--", "origin", address)


def _submodules(checkout: Repository) -> Iterator[Submodule]:
    query = ("--file", ".gitmodules", "--null", "--get-regexp", r"^submodule\..*\.path$")
    settings = checkout.ask("config", *query) or ""
    for setting in settings.split("\0"):
        if not setting:
            continue
        key, _, path = setting.partition("\n")
        entry = checkout.ask("ls-tree", "-z", "HEAD", "--", path) or ""
        facts, _, listed_path = entry.rstrip("\0").partition("\t")
        # .gitmodules may be out of date.
        if listed_path == path and facts.startswith(_SUBMODULE_ENTRY):
            name = key.removeprefix("submodule.").removesuffix(".path")
            yield Submodule(name=name, path=path, commit=facts.removeprefix(_SUBMODULE_ENTRY))


def _local_copy(original: Repository, submodule: Submodule) -> Path | None:
    """Find the commit in a work tree's submodule, or in what git keeps of one that has moved."""
    places = []
    for work_tree in _work_trees(original):
        if (work_tree / submodule.path / ".git").exists():
            places.append(work_tree / submodule.path)
        kept = _repository(work_tree).ask("rev-parse", "--git-path", f"modules/{submodule.name}")
        if kept and (work_tree / kept / "HEAD").is_file():
            places.append(work_tree / kept)
    for place in places:
        if _repository(place).resolve(submodule.commit):
            return place
    return None


def _work_trees(original: Repository) -> list[Path]:
    """List a clone's work trees, this one first. Each has submodules of its own."""
    listing = original.ask("worktree", "list", "--porcelain") or ""
    listed = [Path(root) for root in re.findall(r"(?m)^worktree (.+)$", listing)]
    return list(dict.fromkeys([original.root, *listed]))


def _fetch(submodule: Submodule, original: Repository, target: Path) -> None:
    update = ("submodule", "--quiet", "update", "--init", "--recursive")
    try:
        run_git(target, *update, "--", submodule.path)
    except GitError as error:
        if tells_of_a_full_disk(str(error)):
            raise
        commit = run_git(target, "rev-parse", "--short=12", "HEAD")
        raise RunError(
            Code.DOWNLOAD_FAILED,
            f"{error}\nThe submodule {submodule.path} is not on this machine at the commit that is"
            f" needed. In {original.root}, check out {commit} and run `git submodule update --init"
            " --recursive`. You may then switch back.",
        ) from None
