"""`referee init`: write a working challenge repository."""

import math
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from mlx_referee.contest.commands.other_model import adopt_model, pinned_model
from mlx_referee.contest.commands.settings import update_settings
from mlx_referee.contest.commands.workflows import COPY, Hosting, workflow_files
from mlx_referee.contest.tracks import track_of
from mlx_referee.errors import UsageError
from mlx_referee.formats.challenge import read_challenge
from mlx_referee.interrupts import uninterrupted
from mlx_referee.isolation.git import Repository
from mlx_referee.progress import Progress
from mlx_referee.storage import trees
from mlx_referee.storage.bundled import EXAMPLES
from mlx_referee.storage.cache import temporary_folder
from mlx_referee.storage.files import write_atomically
from mlx_referee.storage.templates import render

_YIELDING = ("README.md", ".gitignore")
"""A new repository often has these already. The user's own stay, and the rest is still written."""


@dataclass(frozen=True)
class InitOptions:
    """`repository` is the root that gets the workflows, if that is not `target` itself."""

    target: Path
    hosting: Hosting
    example: str = "dense"
    model: str | None = None
    revision: str | None = None
    defer: bool = False
    repository: Path | None = None


def init(options: InitOptions, progress: Progress) -> str:
    """Write a challenge and return the next steps. It is staged, so a failure writes nothing."""
    target, root = options.target.resolve(), (options.repository or options.target).resolve()
    if options.model is None and (options.revision is not None or options.defer):
        flag = "--defer" if options.defer else "--revision"
        raise UsageError(f"{flag} needs --model. Name one too.")
    if not target.is_relative_to(root):
        raise UsageError(f"--repository {options.repository}: does not hold {options.target}.")
    existing = next(path for path in (root, *root.parents) if path.is_dir())
    if (
        options.repository is None
        and (around := Repository.holding(existing))
        and around.root != root
    ):
        progress.warn(
            f"{options.target} is inside the repository {around.root}, and GitHub reads workflows"
            " only at the top. Make it a repository of its own, or init with --repository."
        )
    name = re.sub(r"[^A-Za-z0-9]+", "-", target.name).strip("-")[:64] or options.example
    example = EXAMPLES / options.example
    traits = track_of(rules := read_challenge(example)).traits
    if options.hosting.shards > (rules.official.sessions if traits.timed else 1):
        raise UsageError("--shards: a run has no more shards than it has sessions. Use fewer.")
    if 1 < options.hosting.shards < 4:
        progress.warn("An interval over fewer than 4 machines is wide. Use more shards, or one.")
    workflows = workflow_files(
        name, target.relative_to(root).as_posix(), options.hosting, traits.reviewed
    )
    files = {root / path: content for path, content in workflows.items()}

    with temporary_folder() as staging:
        trees.copy_files(example, _names(example), staging)
        update_settings(staging, name=name)
        _unclaimed(files | _contents(staging, target))  # before minutes of downloading
        if options.model is not None:
            model = pinned_model(options.model, options.revision)
            adopt_model(model, staging, target, options.defer, progress)
        files |= _contents(staging, target)

    new = _unclaimed(files)
    with uninterrupted():
        for path, content in files.items():
            if path in new:
                write_atomically(path, content)
            elif path.name in _YIELDING:
                progress.warn(f"{path.name} exists, so the example's was not written.")
    copied = any(path.startswith(COPY) for path in workflows)
    folder = shlex.quote(str(options.target))
    return render(
        "next-steps.txt",
        {},
        name=name,
        folder=folder,
        copy=COPY if copied else "",
        defer=options.defer,
        traits=traits,
    )


def _names(folder: Path) -> list[str]:
    return trees.list_files(folder, math.inf, skip={*trees.LITTER, "results"})


def _contents(staging: Path, target: Path) -> dict[Path, bytes]:
    return {target / name: (staging / name).read_bytes() for name in _names(staging)}


def _unclaimed(files: dict[Path, bytes]) -> set[Path]:
    """Return the paths to write. A second challenge shares the copy of the referee."""
    taken = {path for path in files if path.exists() or path.is_symlink()}
    shared = {
        p for p in taken if COPY in p.as_posix() and p.is_file() and p.read_bytes() == files[p]
    }
    clashes = [parent for path in files for parent in path.parents if parent.is_file()]
    clashes += sorted(path for path in taken - shared if path.name not in _YIELDING)
    if clashes:
        raise UsageError(f"{clashes[0]} exists, and init never overwrites. Name a new folder.")
    return files.keys() - taken
