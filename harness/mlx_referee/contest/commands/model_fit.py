"""Fits the example that `referee init` copies to the organiser's model."""

import sys
import tomllib
from pathlib import Path

from msgspec.structs import asdict

from mlx_referee.contest.checkpoint import challenge_checkpoint
from mlx_referee.contest.commands.options import InitOptions
from mlx_referee.contest.commands.settings import update_settings
from mlx_referee.contest.commands.sizing import (
    fitted_gpu_repeats,
    fitted_limits,
    session_seconds,
    streaming_memory_gb,
)
from mlx_referee.contest.commands.workflows import HOSTED_MINUTES, hosted_runner
from mlx_referee.contest.tracks import track_of
from mlx_referee.errors import UsageError
from mlx_referee.formats.challenge import (
    FILE_NAME,
    PUBLIC_GOLDEN,
    PUBLIC_QUESTIONS,
    Challenge,
    read_challenge_to_run,
)
from mlx_referee.formats.settings import CONTEXT_SETTINGS, Model, config_setting
from mlx_referee.isolation.linux import gpu_devices
from mlx_referee.models.checkpoints import peek_at_model, pinned_model
from mlx_referee.models.sizes import ModelSize, model_size
from mlx_referee.progress import Progress

_DECODE_KEYS = ("decode_tokens", "continuation_tokens")
_LONGEST_QUESTION = 400
"""In tokens, with room for a chat template and a small vocabulary."""


def fit_to_model(options: InitOptions, staging: Path, progress: Progress) -> None:
    """Set the model, the lengths and the limits, from the size of the files and config.json."""
    model = read_challenge_to_run(staging).model
    if options.model is not None:
        model = pinned_model(options.model, options.revision)
    update_settings(staging, model=asdict(model))
    (staging / PUBLIC_GOLDEN).unlink(missing_ok=True)
    stored_bytes, config = peek_at_model(model, staging)
    if config is None:
        progress.warn("The model's config.json needs HF_TOKEN, so check the lengths and [limits].")
    size = model_size(stored_bytes, config)

    _set_given_lengths(options, staging)
    context_tokens = config_setting(config, *CONTEXT_SETTINGS) if config else None
    if context_tokens:
        _fit_to_context(options, staging, context_tokens, progress)
    _fit_repeats(staging, size)

    challenge = read_challenge_to_run(staging)
    on_cpu = _sized_for_cpu(options, challenge, size)
    update_settings(staging, limits=fitted_limits(challenge, size, on_cpu))
    challenge = read_challenge_to_run(staging)
    _warn_of_unfit_runners(options, challenge, size, progress)

    _pin_local_model(options, model, staging, progress)
    device = "a CPU" if on_cpu else "a GPU"
    progress.note(
        f"The limits are for about {size.parameters / 1e9:.2g} billion weights on {device}:"
        f" {challenge.limits.memory_gb:g} GB, and {challenge.limits.request_seconds:g} s a request."
    )


def _pin_local_model(options: InitOptions, model: Model, staging: Path, progress: Progress) -> None:
    if model.path is None:
        return
    if options.defer:  # so that a runner with other files under that path is refused
        checkpoint = challenge_checkpoint(model, staging, progress)
        update_settings(staging, model={"sha256": checkpoint.sha256})
    path = Path(model.path)
    target = options.target.resolve()
    if path.is_relative_to(target):
        update_settings(staging, model={"path": path.relative_to(target).as_posix()})
    else:
        progress.warn(f"Every runner will need the model at {model.path}.")


def _read_lengths(staging: Path) -> dict[str, dict[str, int]]:
    """Return each length that the challenge's own file sets, by table. Tracks name them alike."""
    settings = tomllib.loads((staging / FILE_NAME).read_text(encoding="utf-8"))
    keys = ("prompt_tokens", *_DECODE_KEYS)
    lengths = {}
    for name, table in settings.items():
        if isinstance(table, dict):
            lengths[name] = {key: table[key] for key in keys if key in table}
    return lengths


def _set_given_lengths(options: InitOptions, staging: Path) -> None:
    """Apply --prompt-tokens and --decode-tokens.

    The longest decode becomes the given one. Shorter modes and scenarios keep theirs,
    unless that is more.
    """
    challenge = read_challenge_to_run(staging)
    decode = options.decode_tokens
    scenarios = track_of(challenge).scenario_lengths(challenge, options.prompt_tokens, decode)
    tables = _read_lengths(staging)
    decodes = [table.get(key, 0) for table in tables.values() for key in _DECODE_KEYS]
    replies = [scenario.shape.output_tokens.most for scenario in challenge.scenario]
    longest = max([*decodes, *replies], default=0)
    for table in tables.values():
        for key, length in table.items():
            if key not in _DECODE_KEYS:
                table[key] = options.prompt_tokens or length
            elif decode:
                table[key] = decode if length == longest else min(length, decode)
    update_settings(staging, **tables, **scenarios)


def _fit_to_context(
    options: InitOptions, staging: Path, context_tokens: int, progress: Progress
) -> None:
    """Shorten the example's lengths to fit. Lengths that the user gave must fit as they are."""
    challenge = read_challenge_to_run(staging)
    update_settings(staging, **track_of(challenge).fit_lengths(challenge, context_tokens))
    question_tokens = read_challenge_to_run(staging).workload.question_tokens
    if question_tokens < _LONGEST_QUESTION and (staging / PUBLIC_QUESTIONS).exists():
        progress.warn("The model's context is too short for the example's questions.")
        (staging / PUBLIC_QUESTIONS).unlink()

    fitted = read_challenge_to_run(staging)
    _set_given_lengths(options, staging)
    if read_challenge_to_run(staging) != fitted:
        raise UsageError(
            f"The model's context of {context_tokens:,} tokens cannot hold the prompt and the"
            " tokens after it. Lower --prompt-tokens or --decode-tokens."
        )


def _fit_repeats(staging: Path, size: ModelSize) -> None:
    challenge = read_challenge_to_run(staging)
    if challenge.gpu_rounds > 1:
        update_settings(staging, workload={"gpu_repeats": fitted_gpu_repeats(challenge, size)})


def _sized_for_cpu(options: InitOptions, challenge: Challenge, size: ModelSize) -> bool:
    """Say whether a CPU will run the model: this machine's, or a hosted one that can hold it."""
    if options.device:
        return options.device == "cpu"
    if not options.defer and sys.platform != "darwin" and not gpu_devices():
        return True
    for label in (options.hosting.preview_runner, options.hosting.official_runner):
        runner = hosted_runner(label)
        if runner and runner.on_cpu and not _runner_fault(challenge, size, label):
            return True
    return False


def _warn_of_unfit_runners(
    options: InitOptions, challenge: Challenge, size: ModelSize, progress: Progress
) -> None:
    def check(runs: str, label: str, flag: str) -> None:
        if fault := _runner_fault(challenge, size, label):
            progress.warn(f"{runs} cannot work on {label}: {fault}. Name another with {flag}.")

    check("Previews", options.hosting.preview_runner, "--preview-runner")
    check("Official runs", options.hosting.official_runner, "--official-runner")


def _runner_fault(challenge: Challenge, size: ModelSize, label: str) -> str | None:
    """Say why a runner cannot run the challenge, if it is one of GitHub's and it cannot."""
    runner = hosted_runner(label)
    if runner is None:
        return None
    if not runner.runs_mlx:
        return "MLX does not run on an Intel Mac"
    if runner.on_cpu and challenge.worker.device == "gpu":
        return "it has no GPU"
    on_cpu = runner.on_cpu or challenge.worker.device == "cpu"
    if challenge.workload.cold_files:
        memory_gb = streaming_memory_gb(size)
    else:
        memory_gb = size.memory_bytes(on_cpu, challenge.max_tokens) / 1e9
    if memory_gb > runner.memory_gb:
        return f"the model needs about {memory_gb:.0f} GB of its {runner.memory_gb:g} GB of memory"
    if size.stored_bytes / 1e9 > runner.disk_gb:
        return f"the model is larger than its disk of {runner.disk_gb:g} GB"
    side_seconds = session_seconds(challenge, size, "preview", on_cpu)
    if 2 * (challenge.preview.sessions + 1) * side_seconds > 60 * HOSTED_MINUTES:
        return f"it would take longer than the {HOSTED_MINUTES // 60} hours that GitHub allows"
    return None
