"""`referee init`: write a working challenge repository."""

import math
import re
import shlex
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

from msgspec.structs import asdict

from mlx_referee.contest.checkpoint import challenge_checkpoint
from mlx_referee.contest.commands.options import InitOptions
from mlx_referee.contest.commands.prepare import record_all
from mlx_referee.contest.commands.settings import update_settings
from mlx_referee.contest.commands.sizing import fitted_gpu_repeats, fitted_limits, session_seconds
from mlx_referee.contest.commands.workflows import (
    HOSTED_MINUTES,
    HostedRunner,
    hosted_runner,
    workflow_files,
)
from mlx_referee.contest.tracks import track_of
from mlx_referee.errors import RunError, UsageError
from mlx_referee.formats.challenge import (
    FILE_NAME,
    PUBLIC_GOLDEN,
    PUBLIC_QUESTIONS,
    Challenge,
    read_challenge_to_run,
)
from mlx_referee.formats.settings import CONTEXT_SETTINGS, config_setting
from mlx_referee.interrupts import uninterrupted
from mlx_referee.isolation.git import Repository
from mlx_referee.isolation.linux import gpu_devices
from mlx_referee.models.checkpoints import peek_at_model, pinned_model
from mlx_referee.models.sizes import ModelSize, model_size
from mlx_referee.progress import Progress
from mlx_referee.publish.workflows import COPY
from mlx_referee.storage import trees
from mlx_referee.storage.bundled import EXAMPLES
from mlx_referee.storage.cache import temporary_folder
from mlx_referee.storage.files import write_atomically
from mlx_referee.storage.templates import render

_YIELDING = ("README.md", ".gitignore")
"""A new repository often has these already. The user's own stay, and the rest is still written."""


def init(options: InitOptions, progress: Progress) -> str:
    """Write a challenge and return the next steps. A mistake leaves nothing behind."""
    target, root = options.target.resolve(), (options.repository or options.target).resolve()
    if options.model is None and (options.revision is not None or options.defer):
        flag = "--defer" if options.defer else "--revision"
        raise UsageError(f"{flag} needs --model. Name one too.")
    _check_places(options, target, root, progress)
    name = re.sub(r"[^A-Za-z0-9]+", "-", target.name).strip("-")[:64] or options.example
    example = EXAMPLES / options.example
    traits = track_of(rules := read_challenge_to_run(example)).traits
    if options.hosting.shards > (rules.official.sessions if traits.timed else 1):
        raise UsageError("--shards: a run has no more shards than it has sessions. Use fewer.")
    if rules.scenario and (options.prompt_tokens or options.decode_tokens):
        raise UsageError(
            "--prompt-tokens and --decode-tokens: do nothing on the generate track. Leave them out,"
            " and set each scenario's prompt_tokens and output_tokens in challenge.toml."
        )
    if 1 < options.hosting.shards < 4:
        progress.warn("An interval over fewer than 4 machines is wide. Use more shards, or one.")
    inside = target.relative_to(root).as_posix()
    workflows = workflow_files(name, inside, options.hosting, traits.reviewed)

    with temporary_folder() as staging:
        trees.copy_files(example, _names(example), staging)
        update_settings(staging, name=name)
        if options.device:
            update_settings(staging, worker={"device": options.device})
        files = {root / path: content for path, content in workflows.items()}
        _unclaimed(files | _contents(staging, target))  # before asking the hub
        if options.records:
            _fit_to_model(options, staging, progress)
        limits = read_challenge_to_run(staging).limits
        workflows = workflow_files(name, inside, options.hosting, traits.reviewed, limits)
        files = {root / path: content for path, content in workflows.items()}
        files |= _contents(staging, target)

    new = _unclaimed(files)
    new_folders = {folder for path in new for folder in path.parents if not folder.exists()}
    with uninterrupted():
        for path, content in files.items():
            if path in new:
                write_atomically(path, content)
            elif path.name in _YIELDING:
                progress.warn(f"{path.name} exists, so the example's was not written.")
    copied = any(path.startswith(COPY) for path in workflows)
    folder = shlex.quote(str(options.target))
    recording = options.records and not options.defer
    findings = _record(target, folder, new | new_folders, progress) if recording else []
    return render(
        "next-steps.txt",
        {},
        name=name,
        folder=folder,
        copy=COPY if copied else "",
        defer=options.defer,
        traits=traits,
        findings=findings,
    )


def _check_places(options: InitOptions, target: Path, root: Path, progress: Progress) -> None:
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


def _record(target: Path, typed: str, written: set[Path], progress: Progress) -> list[str]:
    """Record the golden in place, so that the challenge outlasts a stop or a cut download."""
    try:
        return record_all(target, None, progress)[1:]
    except UsageError:
        with uninterrupted():
            for path in sorted({*written, target / PUBLIC_GOLDEN}, reverse=True):
                with suppress(OSError):  # it was never made, or has been filled since
                    (path.rmdir if path.is_dir() else path.unlink)()
        raise
    except (RunError, OSError, KeyboardInterrupt):
        progress.warn(f"The challenge is written. To finish it, run `referee prepare {typed}`.")
        raise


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


_DECODE_KEYS = ("decode_tokens", "continuation_tokens")
_LONGEST_QUESTION = 400
"""In tokens, with room for a chat template and a small vocabulary."""


def _fit_to_model(options: InitOptions, staging: Path, progress: Progress) -> None:
    """Set the model, the lengths and the limits, from the size of the files and config.json."""
    model, target = read_challenge_to_run(staging).model, options.target.resolve()
    if options.model is not None:
        model = pinned_model(options.model, options.revision)
    update_settings(staging, model=asdict(model))
    (staging / PUBLIC_GOLDEN).unlink(missing_ok=True)
    stored_bytes, config = peek_at_model(model, staging)
    if config is None:
        progress.warn("The model's config.json needs HF_TOKEN, so check the lengths and [limits].")
    size = model_size(stored_bytes, config)

    _set_lengths(staging, options.prompt_tokens, options.decode_tokens)
    if config and (context := config_setting(config, *CONTEXT_SETTINGS)):
        _fit_lengths(staging, context, progress)
        fitted = _lengths(staging)
        _set_lengths(staging, options.prompt_tokens, options.decode_tokens)
        if _lengths(staging) != fitted:
            raise UsageError(
                f"The model's context of {context:,} tokens cannot hold the prompt and the tokens"
                " after it. Lower --prompt-tokens or --decode-tokens."
            )
    _fit_repeats(staging, size)
    on_cpu = _sized_for_cpu(options, challenge := read_challenge_to_run(staging), size)
    update_settings(staging, limits=fitted_limits(challenge, size, on_cpu))
    challenge = read_challenge_to_run(staging)
    for flag, label, what in (
        ("--preview-runner", options.hosting.preview_runner, "Previews"),
        ("--official-runner", options.hosting.official_runner, "Official runs"),
    ):
        if (runner := hosted_runner(label)) and (why := _misfit(challenge, size, runner)):
            progress.warn(f"{what} cannot work on {label}: {why}. Name another with {flag}.")

    if model.path is not None:
        if options.defer:  # so that a runner with other files under that path is refused
            update_settings(
                staging, model={"sha256": challenge_checkpoint(model, staging, progress).sha256}
            )
        if Path(model.path).is_relative_to(target):
            update_settings(
                staging, model={"path": Path(model.path).relative_to(target).as_posix()}
            )
        else:
            progress.warn(f"Every runner will need the model at {model.path}.")
    device = "a CPU" if on_cpu else "a GPU"
    progress.note(
        f"The limits are for about {size.parameters / 1e9:.2g} billion weights on {device}:"
        f" {challenge.limits.memory_gb:g} GB, and {challenge.limits.request_seconds:g} s a request."
    )


def _fit_repeats(staging: Path, size: ModelSize) -> None:
    if (challenge := read_challenge_to_run(staging)).gpu_rounds > 1:
        update_settings(staging, workload={"gpu_repeats": fitted_gpu_repeats(challenge, size)})


def _sized_for_cpu(options: InitOptions, challenge: Challenge, size: ModelSize) -> bool:
    """Say whether a CPU will run the model: this machine's, or a hosted one that can hold it."""
    if options.device:
        return options.device == "cpu"
    if not options.defer and sys.platform != "darwin" and not gpu_devices():
        return True
    runners = map(hosted_runner, (options.hosting.preview_runner, options.hosting.official_runner))
    return any(r and r.on_cpu and not _misfit(challenge, size, r) for r in runners)


def _misfit(challenge: Challenge, size: ModelSize, runner: HostedRunner) -> str | None:
    """Say why a hosted runner cannot run the challenge, if it cannot."""
    if runner.on_cpu and challenge.worker.device == "gpu":
        return "it has no GPU"
    on_cpu = runner.on_cpu or challenge.worker.device == "cpu"
    memory = size.memory_bytes(on_cpu, challenge.max_tokens) / 1e9
    if challenge.workload.cold_files:
        memory = 0.75 * size.stored_bytes / 1e9
    if memory > runner.memory_gb:
        return f"the model needs about {memory:.0f} GB of its {runner.memory_gb:g} GB of memory"
    if size.stored_bytes / 1e9 > runner.disk_gb:
        return f"the model is larger than its disk of {runner.disk_gb:g} GB"
    session = session_seconds(challenge, size, "preview", on_cpu)
    if 2 * (challenge.preview.sessions + 1) * session > 60 * HOSTED_MINUTES:
        return f"it would take longer than the {HOSTED_MINUTES // 60} hours that GitHub allows"
    return None


def _lengths(staging: Path) -> dict[str, dict[str, int]]:
    """Return each length that the challenge's own file sets, by table. Tracks name them alike."""
    tables = tomllib.loads((staging / FILE_NAME).read_text(encoding="utf-8"))
    return {
        name: {key: table[key] for key in ("prompt_tokens", *_DECODE_KEYS) if key in table}
        for name, table in tables.items()
        if isinstance(table, dict)
    }


def _set_lengths(staging: Path, prompt: int | None, decode: int | None) -> None:
    """Set the lengths.

    The longest decode becomes `decode`. Shorter modes keep theirs, unless that is more.
    """
    tables = _lengths(staging)
    longest = max((t.get(key, 0) for t in tables.values() for key in _DECODE_KEYS), default=0)
    for table in tables.values():
        for key, length in table.items():
            if key not in _DECODE_KEYS:
                table[key] = prompt or length
            elif decode:
                table[key] = decode if length == longest else min(length, decode)
    update_settings(staging, **tables)


def _fit_lengths(staging: Path, context: int, progress: Progress) -> None:
    challenge = read_challenge_to_run(staging)
    update_settings(staging, **track_of(challenge).fit_lengths(challenge, context))
    short = read_challenge_to_run(staging).workload.question_tokens < _LONGEST_QUESTION
    if short and (staging / PUBLIC_QUESTIONS).exists():
        progress.warn("The model's context is too short for the example's questions.")
        (staging / PUBLIC_QUESTIONS).unlink()
