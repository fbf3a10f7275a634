"""`referee init`: write a working challenge repository."""

import math
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import asdict

from mlx_referee.contest.commands import golden
from mlx_referee.contest.commands.settings import update_settings
from mlx_referee.contest.commands.workflows import COPY, Hosting, workflow_files
from mlx_referee.contest.tracks import track_of
from mlx_referee.errors import UsageError
from mlx_referee.formats.challenge import PUBLIC_GOLDEN, PUBLIC_QUESTIONS, Model, read_challenge
from mlx_referee.formats.settings import CONTEXT_SETTINGS, Limits
from mlx_referee.interrupts import uninterrupted
from mlx_referee.isolation.git import Repository
from mlx_referee.progress import Progress
from mlx_referee.services import hub
from mlx_referee.services.models import get_checkpoint, remote_files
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


_EXAMPLE_BYTES = 273e6
"""The size of the checkpoint that the default limits suit."""
_LONGEST_QUESTION = 400
"""In tokens, with room for a chat template and a small vocabulary."""


def pinned_model(model: str, revision: str | None) -> Model:
    folder = Path(model).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise UsageError("--revision does not apply to a local folder. Leave it out.")
        return Model(path=str(folder.resolve()))
    if not re.fullmatch(r"([A-Za-z0-9][\w.-]{0,95}/)?\w[\w.-]{0,95}", model, re.ASCII):
        raise UsageError(f"--model {model}: is neither a folder nor an owner/name on Hugging Face.")
    try:
        return Model(id=model, revision=hub.resolve_revision(model, revision))
    except hub.NotOnHubError as error:
        raise UsageError(f"--model {model}: is not a folder, and {error}") from None


def adopt_model(model: Model, staging: Path, target: Path, defer: bool, progress: Progress) -> None:
    """With `defer`, the model is neither downloaded nor run: `referee prepare` does that."""
    update_settings(staging, model=asdict(model))
    (staging / PUBLIC_GOLDEN).unlink(missing_ok=True)
    if defer and model.id and model.revision:
        _fit_limits(staging, sum(file.size for file in remote_files(model.id, model.revision)))
        return
    checkpoint = get_checkpoint(model, staging, progress)
    update_settings(staging, model={"sha256": checkpoint.sha256})
    _fit_limits(staging, checkpoint.size)
    if context := checkpoint.setting(*CONTEXT_SETTINGS):
        _fit_lengths(staging, context, progress)
    if not defer:
        golden.make(staging, golden.RecordOptions(), progress)
    if model.path is not None and Path(model.path).is_relative_to(target.resolve()):
        update_settings(
            staging, model={"path": Path(model.path).relative_to(target.resolve()).as_posix()}
        )
    elif model.path is not None:
        progress.warn(f"Every runner will need the model at {model.path}.")


def _fit_limits(staging: Path, size: int) -> None:
    usual, gigabytes, scale = Limits(), size / 1e9, max(size / _EXAMPLE_BYTES, 1)
    times = ("transform_seconds", "load_seconds", "request_seconds")
    limits = {key: min(round(getattr(usual, key) * scale), 86_400) for key in times}
    # A 16-bit checkpoint doubles on a CPU, and both forms exist while it loads.
    limits["memory_gb"] = math.ceil(max(usual.memory_gb, 4 * gigabytes + 1.5))
    if read_challenge(staging).workload.cold_files:  # a contest in streaming needs a tight cap
        limits["memory_gb"] = round(max(0.75 * gigabytes, 1), 1)
    limits["weights_gb"] = math.ceil(max(usual.weights_gb, 3 * gigabytes))
    update_settings(staging, limits=limits)


def _fit_lengths(staging: Path, context: int, progress: Progress) -> None:
    challenge = read_challenge(staging)
    update_settings(staging, **track_of(challenge).fit_lengths(challenge, context))
    short = read_challenge(staging).workload.question_tokens < _LONGEST_QUESTION
    if short and (staging / PUBLIC_QUESTIONS).exists():
        progress.warn("The model's context is too short for the example's questions.")
        (staging / PUBLIC_QUESTIONS).unlink()
