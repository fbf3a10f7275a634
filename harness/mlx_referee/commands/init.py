"""`referee init`: write a working challenge repository."""

import math
import re
from pathlib import Path
from typing import Any

import tomlkit

from mlx_referee.commands import golden
from mlx_referee.errors import UsageError
from mlx_referee.formats.challenge import FILE_NAME, PUBLIC_QUESTIONS, Limits, Model, Workload
from mlx_referee.formats.documents import DocumentError
from mlx_referee.formats.questions import ANSWER_TOKENS
from mlx_referee.interrupts import uninterrupted
from mlx_referee.progress import Progress
from mlx_referee.services import hub
from mlx_referee.services.models import Checkpoint, get_checkpoint
from mlx_referee.storage import trees
from mlx_referee.storage.atomic import write_atomically
from mlx_referee.storage.bundled import EXAMPLES
from mlx_referee.storage.cache import temporary_folder

_EXAMPLE_BYTES = 272e6
"""The size of the checkpoint that the default limits suit."""
_LONGEST_QUESTION = 400
"""In tokens, with room for a chat template and a small vocabulary."""
_YIELDING = ("README.md", ".gitignore")
"""A new repository often has these already. The user's own stay, and the rest is still written."""


def init(
    target: Path, example: str, model: str | None, revision: str | None, progress: Progress
) -> None:
    """Everything is built elsewhere first, so a failure leaves `target` as it was."""
    if revision is not None and model is None:
        raise UsageError("--revision needs --model. Name the model too.")
    with temporary_folder() as staging:
        trees.copy_files(EXAMPLES / example, _files(EXAMPLES / example), staging)
        trees.copy_files(staging / "baseline", _files(staging / "baseline"), staging / "submission")
        names = _unclaimed(_files(staging), target, progress)

        settings: Any = tomlkit.parse((staging / FILE_NAME).read_text(encoding="utf-8"))
        name = re.sub(r"[^A-Za-z0-9._-]+", "-", target.resolve().name).strip("._-")
        settings["name"] = name[:64] or example
        if model is not None:
            _adopt_model(settings, _pinned(model, revision), staging, target, progress)
        (staging / FILE_NAME).write_text(tomlkit.dumps(settings), encoding="utf-8")

        with uninterrupted():
            for name in set(names).intersection(_files(staging)):
                write_atomically(target / name, (staging / name).read_bytes())


def _files(folder: Path) -> list[str]:
    return trees.list_files(folder, math.inf, skip=trees.LITTER)


def _unclaimed(names: list[str], target: Path, progress: Progress) -> list[str]:
    paths = {name: target / name for name in names}
    taken = [name for name, path in paths.items() if path.exists() or path.is_symlink()]
    blocked = [parent for path in paths.values() for parent in path.parents if parent.is_file()]
    if clashes := [*blocked, *(paths[name] for name in taken if name not in _YIELDING)]:
        raise UsageError(f"{clashes[0]} exists, and init never overwrites. Name a new folder.")
    for name in taken:
        progress.warn(f"{name} exists, so the example's was not written.")
    return [name for name in names if name not in taken]


def _pinned(model: str, revision: str | None) -> Model:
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


def _adopt_model(
    settings: Any, model: Model, staging: Path, target: Path, progress: Progress
) -> None:
    checkpoint = get_checkpoint(model, staging, progress)
    table = settings["model"]
    if model.path is None:
        table.update(id=model.id, revision=model.revision)
    else:
        del table["id"], table["revision"]
        table["path"] = model.path
    table["sha256"] = checkpoint.sha256
    _fit(settings, checkpoint)
    if settings["workload"]["question_tokens"] < _LONGEST_QUESTION:
        progress.warn("The model's context is too short for the example's questions.")
        (staging / PUBLIC_QUESTIONS).unlink()
    (staging / FILE_NAME).write_text(tomlkit.dumps(settings), encoding="utf-8")
    try:
        golden.make(staging, progress)
    except DocumentError as error:
        raise DocumentError(target / FILE_NAME, *error.faults) from None
    if model.path is not None and Path(model.path).is_relative_to(target.resolve()):
        table["path"] = Path(model.path).relative_to(target.resolve()).as_posix()


def _fit(settings: Any, checkpoint: Checkpoint) -> None:
    """Raise the limits for a larger model, and shorten the requests for a short context."""
    scale = max(checkpoint.size / _EXAMPLE_BYTES, 1)
    gigabytes, limits, usual = checkpoint.size / 1e9, settings["limits"], Limits()
    # A 16-bit checkpoint doubles on a CPU, and both forms exist while it loads.
    limits["memory_gb"] = math.ceil(max(usual.memory_gb, 4 * gigabytes + 1.5))
    limits["weights_gb"] = math.ceil(max(usual.weights_gb, 3 * gigabytes))
    for key in ("transform_seconds", "load_seconds", "request_seconds"):
        limits[key] = round(getattr(usual, key) * scale)

    context = checkpoint.setting("max_position_embeddings", "n_positions", "max_seq_len")
    if context:
        room = max(context - ANSWER_TOKENS, 1)
        settings["workload"]["question_tokens"] = min(Workload().question_tokens, room)
    if context and context < Workload().prompt_tokens + settings["official"]["decode_tokens"]:
        settings["workload"]["prompt_tokens"] = context * 2 // 3
        for mode in ("official", "preview", "quick"):
            settings[mode]["decode_tokens"] = min(settings[mode]["decode_tokens"], context // 3)
