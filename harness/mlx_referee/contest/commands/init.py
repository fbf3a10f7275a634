"""`referee init`: write a working challenge repository."""

import math
import re
import shlex
from contextlib import suppress
from pathlib import Path

from mlx_referee.contest.commands.model_fit import fit_to_model
from mlx_referee.contest.commands.options import InitOptions
from mlx_referee.contest.commands.prepare import record_all
from mlx_referee.contest.commands.settings import update_settings
from mlx_referee.contest.commands.workflows import workflow_files
from mlx_referee.contest.tracks import track_of
from mlx_referee.errors import RunError, UsageError
from mlx_referee.formats.challenge import PUBLIC_GOLDEN, Challenge, read_challenge_to_run
from mlx_referee.interrupts import uninterrupted
from mlx_referee.isolation.git import Repository
from mlx_referee.progress import Progress
from mlx_referee.publish.referee_copy import COPY
from mlx_referee.storage import trees
from mlx_referee.storage.bundled import EXAMPLES
from mlx_referee.storage.cache import temporary_folder
from mlx_referee.storage.files import write_atomically
from mlx_referee.storage.templates import render

_YIELDING = ("README.md", ".gitignore")
"""A new repository often has these already. The user's own stay, and the rest is still written."""


def init(options: InitOptions, progress: Progress) -> str:
    """Write a challenge and return the next steps. A mistake leaves nothing behind."""
    target = options.target.resolve()
    root = (options.repository or options.target).resolve()
    _check_model_flags(options)
    _check_places(options, target, root, progress)
    example = EXAMPLES / options.example
    rules = read_challenge_to_run(example)
    _check_shards(options, rules, progress)

    track = track_of(rules)
    reviewed = track.is_reviewed(rules)
    name = re.sub(r"[^A-Za-z0-9]+", "-", target.name).strip("-")[:64] or options.example
    inside = target.relative_to(root).as_posix()
    workflows = workflow_files(name, inside, options.hosting, reviewed)
    with temporary_folder() as staging:
        trees.copy_files(example, _file_names(example), staging)
        update_settings(staging, name=name)
        if options.device:
            update_settings(staging, worker={"device": options.device})
        # So that a clash shows before the hub is asked.
        _paths_to_write(_under(root, workflows) | _under(target, _read_files(staging)))
        if options.records:
            fit_to_model(options, staging, progress)
        limits = read_challenge_to_run(staging).limits
        workflows = workflow_files(name, inside, options.hosting, reviewed, limits=limits)
        files = _under(root, workflows) | _under(target, _read_files(staging))
    written = _write(files, progress)

    typed_folder = shlex.quote(str(options.target))
    findings = []
    if options.records and not options.defer:
        findings = _record(target, typed_folder, written, progress)
    copies_the_referee = any(path.startswith(COPY) for path in workflows)
    return render(
        "next-steps.txt",
        {},
        name=name,
        folder=typed_folder,
        copy=COPY if copies_the_referee else "",
        defer=options.defer,
        track=track,
        reviewed=reviewed,
        findings=findings,
    )


def _check_model_flags(options: InitOptions) -> None:
    if options.model is None and (options.revision is not None or options.defer):
        flag = "--defer" if options.defer else "--revision"
        raise UsageError(f"{flag} needs --model. Name one too.")


def _check_places(options: InitOptions, target: Path, root: Path, progress: Progress) -> None:
    if not target.is_relative_to(root):
        raise UsageError(f"--repository {options.repository}: does not hold {options.target}.")
    if options.repository is not None:
        return
    existing = next(path for path in (root, *root.parents) if path.is_dir())
    around = Repository.holding(existing)
    if around and around.root != root:
        progress.warn(
            f"{options.target} is inside the repository {around.root}, and GitHub reads workflows"
            " only at the top. Make it a repository of its own, or init with --repository."
        )


def _check_shards(options: InitOptions, rules: Challenge, progress: Progress) -> None:
    track = track_of(rules)
    shards = options.hosting.shards
    if fault := track.shard_fault(rules, "official", shards):
        raise UsageError(f"--shards: {fault}")
    if 1 < shards < 4:
        progress.warn("An interval over fewer than 4 machines is wide. Use more shards, or one.")


def _file_names(folder: Path) -> list[str]:
    return trees.list_files(folder, math.inf, skip={*trees.LITTER, "results"})


def _read_files(folder: Path) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in _file_names(folder)}


def _under(folder: Path, files: dict[str, bytes]) -> dict[Path, bytes]:
    return {folder / name: content for name, content in files.items()}


def _paths_to_write(files: dict[Path, bytes]) -> set[Path]:
    """Return the paths that are free, and refuse if anything of the user's is in the way."""
    taken = {path for path in files if path.exists() or path.is_symlink()}
    clashes = [parent for path in files for parent in path.parents if parent.is_file()]
    for path in sorted(taken):
        if path.name not in _YIELDING and not _is_shared_copy(path, files[path]):
            clashes.append(path)
    if clashes and COPY in clashes[0].as_posix():
        raise UsageError(
            f"{clashes[0]} is of another referee. Update it first, with `referee workflows` or"
            " `referee compare-workflows`."
        )
    if clashes:
        raise UsageError(f"{clashes[0]} exists, and init never overwrites. Name a new folder.")
    return files.keys() - taken


def _is_shared_copy(path: Path, content: bytes) -> bool:
    """Say whether this is a file of the copy of the referee, which a second challenge shares."""
    return COPY in path.as_posix() and path.is_file() and path.read_bytes() == content


def _write(files: dict[Path, bytes], progress: Progress) -> set[Path]:
    """Write the files, and return every file and folder that this made."""
    new_files = _paths_to_write(files)
    new_folders = {folder for path in new_files for folder in path.parents if not folder.exists()}
    with uninterrupted():
        for path, content in files.items():
            if path in new_files:
                write_atomically(path, content)
            elif path.name in _YIELDING and not _is_shared_copy(path, content):
                progress.warn(f"{path.name} exists, so the example's was not written.")
    return new_files | new_folders


def _record(target: Path, typed_folder: str, written: set[Path], progress: Progress) -> list[str]:
    """Record the public data in place, so that the challenge outlasts a stop or a cut download."""
    try:
        return record_all(target, None, progress).findings
    except UsageError:
        _remove(written | {target / PUBLIC_GOLDEN})
        raise
    except (RunError, OSError, KeyboardInterrupt):
        command = f"referee prepare {typed_folder}"
        progress.warn(f"The challenge is written. To finish it, run `{command}`.")
        raise


def _remove(paths: set[Path]) -> None:
    with uninterrupted():
        for path in sorted(paths, reverse=True):  # a folder comes after what is in it
            with suppress(OSError):  # it was never made, or has been filled since
                if path.is_dir():
                    path.rmdir()
                else:
                    path.unlink()
