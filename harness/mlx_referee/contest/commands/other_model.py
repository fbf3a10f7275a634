"""Turns an example into a challenge for another model."""

import math
import re
from pathlib import Path

from msgspec.structs import asdict

from mlx_referee.contest.commands import golden
from mlx_referee.contest.commands.settings import update_settings
from mlx_referee.contest.tracks import track_of
from mlx_referee.errors import UsageError
from mlx_referee.formats.challenge import PUBLIC_GOLDEN, PUBLIC_QUESTIONS, Model, read_challenge
from mlx_referee.formats.settings import Limits
from mlx_referee.progress import Progress
from mlx_referee.services import hub
from mlx_referee.services.models import get_checkpoint, remote_files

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
    if context := checkpoint.setting("max_position_embeddings", "n_positions", "max_seq_len"):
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
    if read_challenge(staging).workload.question_tokens < _LONGEST_QUESTION:
        progress.warn("The model's context is too short for the example's questions.")
        (staging / PUBLIC_QUESTIONS).unlink(missing_ok=True)
