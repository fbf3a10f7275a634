"""Reads what --model names: a checkpoint, a GGUF, a miniature, or what a diff touches."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mlx_referee.errors import UsageError
from mlx_referee.formats.comparison import CHANGED, MAX_NAMED_MODELS, MAX_TEXT, MINIATURE_PREFIX
from mlx_referee.formats.settings import Model
from mlx_referee.formats.text import neutralise
from mlx_referee.models.checkpoints import (
    ModelError,
    files_with_weights,
    files_without_weights,
    pinned_model,
)
from mlx_referee.models.gguf_model import gguf_type
from mlx_referee.models.gguf_sources import fetch_gguf, names_a_gguf
from mlx_referee.models.model_files import has_tokenizer, needs_remote_code
from mlx_referee.models.own_code import own_code_error
from mlx_referee.progress import Progress
from mlx_referee.storage.files import expand_home
from mlx_referee.storage.trees import digest_of

_MODEL_TYPE = re.compile(r"[\w-]{1,64}", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class NamedModel:
    given: str
    files: Mapping[str, Path] = field(default_factory=dict)
    """Those of a miniature have no weights, and there are none if only its type was named."""
    revision: str | None = None
    model_type: str = ""
    """It is set only if no file gives it."""

    @property
    def name(self) -> str:
        return one_line(self.given)

    @property
    def is_miniature(self) -> bool:
        return self.given.startswith(MINIATURE_PREFIX)

    @property
    def is_gguf(self) -> bool:
        return "config.json" in self.files and gguf_type(self.files["config.json"]) is not None


def names_miniatures(given: str) -> bool:
    return given == CHANGED or given.startswith(MINIATURE_PREFIX)


def one_line(given: str) -> str:
    """Return what the user typed, as a record can hold it."""
    return neutralise(" ".join(given.split()))[-MAX_TEXT:]


def miniature_of_type(model_type: str) -> NamedModel:
    return NamedModel(given=MINIATURE_PREFIX + model_type, model_type=model_type)


def fetch_models(
    given: Sequence[str], progress: Progress, *, with_code: bool, with_weights: bool = True
) -> list[NamedModel]:
    """Fetch all but `changed`, which is known only once the sides are built.

    Servers that are running already have the weights, and need only a config and a tokenizer here.
    """
    distinct = list(dict.fromkeys(given))
    if len(distinct) > MAX_NAMED_MODELS:
        raise UsageError(
            f"--model: one comparison takes at most {MAX_NAMED_MODELS}. Split them up."
        )
    return [_fetch(each, progress, with_code, with_weights) for each in distinct if each != CHANGED]


def fetch_checkpoint(
    given: str, flag: str, progress: Progress, *, with_code: bool, with_weights: bool = True
) -> NamedModel:
    """Fetch a real model that something other than --model names."""
    if names_miniatures(given.lower()):
        raise UsageError(f"{flag} {given}: is no checkpoint. Name a folder, or owner/name.")
    try:
        return _fetch(given, progress, with_code, with_weights)
    except UsageError as error:
        raise UsageError(re.sub("^--model", flag, str(error))) from None


def link_files(files: Mapping[str, Path], parent: Path) -> Path:
    """Return a folder of links, which keeps the files' neighbours out of a worker's sight."""
    folder = parent / digest_of({name: ascii(path) for name, path in files.items()})
    if not folder.exists():
        folder.mkdir()
        for name, path in files.items():
            (folder / name).symlink_to(path)
    return folder


def _fetch(given: str, progress: Progress, with_code: bool, with_weights: bool) -> NamedModel:
    name = given.removeprefix(MINIATURE_PREFIX)
    is_miniature = name != given
    if is_miniature and _MODEL_TYPE.fullmatch(name) and not Path(name, "config.json").is_file():
        return miniature_of_type(name)
    if not name:
        raise UsageError(f"--model {given}: name a model, or after mini: a type such as llama.")
    if names_a_gguf(name):
        if is_miniature:
            raise UsageError(f"--model {given}: a GGUF has no miniature. Leave out mini:.")
        gguf = fetch_gguf(name, progress, with_weights=with_weights)
        return NamedModel(given=given, files=gguf.files, revision=gguf.revision)
    model = _pinned(name)
    try:
        if is_miniature or not with_weights:
            files = files_without_weights(model, progress, with_code=with_code)
        else:
            files = files_with_weights(model, progress, with_code=with_code)
    except ModelError as error:
        raise UsageError(f"--model {given}: {error.reason}") from None
    if not (with_weights or is_miniature or has_tokenizer(files)):
        raise UsageError(f"--model {given}: has no tokenizer. Name the model that the servers run.")
    if needs_remote_code(files) and not with_code:
        raise own_code_error(is_contest=False)
    return NamedModel(given=given, files=files, revision=model.revision)


def _pinned(name: str) -> Model:
    """A model is a folder, owner/name, or owner/name@revision."""
    if expand_home(name).is_dir():
        return pinned_model(name, None)
    if name.startswith("~"):
        raise UsageError(f"--model {name}: is not a folder. Check the path.")
    repository, _, revision = name.partition("@")
    return pinned_model(repository, revision or None)
