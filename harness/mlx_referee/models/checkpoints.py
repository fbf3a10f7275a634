"""The reference checkpoint: from the cache, the hub or a local folder, and always verified."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec
from filelock import FileLock

from mlx_referee.errors import UsageError
from mlx_referee.formats.settings import Model, config_setting
from mlx_referee.formats.text import LFS_POINTER
from mlx_referee.models import hub
from mlx_referee.models.model_files import (
    INDEX,
    is_about_weights,
    is_wanted,
    require_config,
    require_model,
    stray_weights,
)
from mlx_referee.progress import Progress
from mlx_referee.storage.cache import cache_area, require_room, use_entry
from mlx_referee.storage.digests import known_sha256
from mlx_referee.storage.files import expand_home, read_file_up_to, write_atomically
from mlx_referee.storage.trees import digest_of, file_sha256

_HUB_ID = re.compile(r"([A-Za-z0-9][\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


class ModelError(UsageError):
    """A model that is not where, or what, its `key` says. The caller knows who named it."""

    def __init__(self, key: str, reason: str) -> None:
        super().__init__(f"model.{key}: {reason}")
        self.reason = reason


@dataclass(frozen=True)
class Checkpoint:
    """`sha256` also covers any stray weight file, so that a stored digest stays right."""

    files: dict[str, Path]
    sha256: str

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.files.values())

    def setting(self, *names: str) -> int | None:
        return config_setting(self.files["config.json"], *names)


class ModelPeek(NamedTuple):
    """What can be known of a model without its weights."""

    stored_bytes: int
    config: Path | None
    """A gated model shows anyone its size, but its config.json only to those with access."""


@dataclass(frozen=True)
class _LocalFiles:
    files: dict[str, Path]
    strays: dict[str, Path]
    """Weight files beside the model that are no part of it."""


@dataclass(frozen=True)
class _HubModel:
    """A model's folder in the cache, and the files that the hub lists for it."""

    repo: str
    folder: Path
    listing: list[hub.RemoteFile]

    def fetch(self, file: hub.RemoteFile, progress: Progress) -> str:
        return hub.fetch(file, self.folder / file.name, progress)

    def files_without_strays(self) -> list[hub.RemoteFile]:
        """Fetch the index, if there is one, and keep only the weights that it lists."""
        by_name = {file.name: file for file in self.listing}
        index = None
        if INDEX in by_name:
            self.fetch(by_name[INDEX], Progress())
            index = self.folder / INDEX
        strays = stray_weights(by_name, index, where=self.repo)
        return [file for file in self.listing if file.name not in strays]


def get_checkpoint(
    model: Model, base_folder: Path, progress: Progress, *, with_code: bool = False
) -> Checkpoint:
    """Fetch and verify a model. A relative path starts at `base_folder`.

    `with_code` adds the model's own Python files, which the digest then covers too.
    """
    if model.id is not None and model.revision is not None:
        try:
            checkpoint = _from_hub(model.id, model.revision, progress, with_code)
        except hub.NotOnHubError as error:
            raise ModelError("id", str(error)) from None
    else:
        checkpoint = _from_folder(model, base_folder, with_code)
    if model.sha256 is not None and model.sha256 != checkpoint.sha256:
        raise ModelError(
            "sha256",
            f"the model's files have the digest {checkpoint.sha256}."
            " If you changed the model, put that here and rerun `referee golden`.",
        )
    return checkpoint


def files_with_weights(model: Model, progress: Progress, *, with_code: bool) -> dict[str, Path]:
    """Fetch a model whose digest is of no use. A folder's weights then need not be read."""
    if model.id is None or model.revision is None:
        return _local_files(model, Path(), with_code).files
    return get_checkpoint(model, Path(), progress, with_code=with_code).files


def peek_at_model(model: Model, base_folder: Path) -> ModelPeek:
    """Return a model's size and its config.json, without fetching or reading its weights."""
    if model.id is None or model.revision is None:
        files = _local_files(model, base_folder).files
        stored_bytes = sum(path.stat().st_size for path in files.values())
        return ModelPeek(stored_bytes, config=files["config.json"])
    with _locked_hub_model(model.id, model.revision) as hub_model:
        config = next(file for file in hub_model.listing if file.name == "config.json")
        try:
            hub_model.fetch(config, Progress())
        except hub.NotOnHubError:
            stored_bytes = sum(file.size for file in hub_model.listing)
            return ModelPeek(stored_bytes, config=None)
        stored_bytes = sum(file.size for file in hub_model.files_without_strays())
        return ModelPeek(stored_bytes, config=hub_model.folder / config.name)


def files_without_weights(model: Model, progress: Progress, *, with_code: bool) -> dict[str, Path]:
    """Return a model's config.json, and whatever it has of a tokenizer, templates and settings.

    The model need have no weights, and none are fetched or read.
    """
    if model.id is not None and model.revision is not None:
        try:
            return _fetch_without_weights(model.id, model.revision, progress, with_code)
        except hub.NotOnHubError as error:
            raise ModelError("id", str(error)) from None
    folder = _local_folder(model, Path())
    wanted = _wanted_files(folder, with_code)
    files = {name: path for name, path in wanted.items() if not is_about_weights(name)}
    require_config([*files, *(path.name for path in folder.glob("*.gguf"))], where=folder)
    _refuse_lfs_pointers(folder, files)
    return files


def _fetch_without_weights(
    repo: str, revision: str, progress: Progress, with_code: bool
) -> dict[str, Path]:
    with locked_folder(repo, revision) as folder:
        listing = _whole_listing(repo, folder)
        require_config([file.name for file in listing], where=repo)
        files = {}
        for file in listing:
            if is_wanted(file.name, with_code=with_code) and not is_about_weights(file.name):
                files[file.name] = folder / file.name
                hub.fetch(file, files[file.name], progress)
    return files


def _from_folder(model: Model, base_folder: Path, with_code: bool) -> Checkpoint:
    local = _local_files(model, base_folder, with_code)
    all_files = local.files | local.strays
    digests = {name: known_sha256(path) for name, path in all_files.items()}
    return Checkpoint(local.files, sha256=digest_of(digests))


def _local_folder(model: Model, base_folder: Path) -> Path:
    folder = base_folder / expand_home(model.path or "")
    if not folder.is_dir():
        raise ModelError("path", f"{folder} is not a folder. Correct the path.")
    return folder


def _wanted_files(folder: Path, with_code: bool) -> dict[str, Path]:
    entries = sorted(folder.iterdir())
    wanted = [path for path in entries if is_wanted(path.name, with_code=with_code)]
    if wanted and all(path.is_symlink() and not path.exists() for path in wanted):
        raise UsageError(
            f"{folder}: its files are links that lead nowhere. Copy the model again with `cp -RL`."
        )
    return {path.name: path.resolve() for path in wanted if path.is_file()}


def _refuse_lfs_pointers(folder: Path, files: dict[str, Path]) -> None:
    for name, path in files.items():
        if read_file_up_to(path, len(LFS_POINTER)) == LFS_POINTER:
            raise UsageError(
                f"{folder / name}: is only a git LFS pointer. To fetch the model's files, run"
                " `git lfs install` and then `git lfs pull` in that folder."
            )


def _local_files(model: Model, base_folder: Path, with_code: bool = False) -> _LocalFiles:
    folder = _local_folder(model, base_folder)
    files = _wanted_files(folder, with_code)
    unwanted_names = [path.name for path in folder.iterdir() if not is_wanted(path.name)]
    require_model([*files, *unwanted_names], where=folder)
    _refuse_lfs_pointers(folder, files)
    stray_names = stray_weights(files, index=files.get(INDEX), where=folder)
    return _LocalFiles(
        files={name: path for name, path in files.items() if name not in stray_names},
        strays={name: path for name, path in files.items() if name in stray_names},
    )


def _from_hub(repo: str, revision: str, progress: Progress, with_code: bool) -> Checkpoint:
    with _locked_hub_model(repo, revision, with_code) as hub_model:
        folder = hub_model.folder
        needed = hub_model.files_without_strays()
        missing_bytes = sum(hub.bytes_to_fetch(file, folder / file.name) for file in needed)
        require_room(folder, missing_bytes, f"Downloading {repo}")
        digests = {file.name: hub_model.fetch(file, progress) for file in needed}
    files = {name: folder / name for name in digests}
    # A stray is never downloaded. Weights are kept in LFS, so the listing has their SHA-256.
    stray_digests = {file.name: file.checksum for file in hub_model.listing if file not in needed}
    return Checkpoint(files, sha256=digest_of(digests | stray_digests))


@contextmanager
def locked_folder(repo: str, revision: str) -> Iterator[Path]:
    """Lock a model's folder in the cache, which is named after the revision."""
    entry = cache_area("models") / repo.replace("/", "--")
    use_entry("models", entry)
    folder = entry / revision
    folder.mkdir(exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        yield folder


@contextmanager
def _locked_hub_model(repo: str, revision: str, with_code: bool = False) -> Iterator[_HubModel]:
    """Lock a model's folder in the cache, and list the files that belong in it."""
    with locked_folder(repo, revision) as folder:
        if with_code:
            listing = _model_files(repo, _whole_listing(repo, folder), with_code=True)
        else:
            listing = kept_listing(
                folder.with_suffix(".json"),
                lambda: _model_files(repo, hub.list_files(repo, revision), with_code=False),
            )
        yield _HubModel(repo, folder, listing)


def _model_files(repo: str, listing: list[hub.RemoteFile], with_code: bool) -> list[hub.RemoteFile]:
    require_model([file.name for file in listing], where=repo)
    return [file for file in listing if is_wanted(file.name, with_code=with_code)]


def _whole_listing(repo: str, folder: Path) -> list[hub.RemoteFile]:
    """List every file. This is kept apart from a checkpoint's listing, which has no code."""
    return kept_listing(
        folder.with_suffix(".all.json"), lambda: hub.list_files(repo, revision=folder.name)
    )


def kept_listing(path: Path, ask: Callable[[], list[hub.RemoteFile]]) -> list[hub.RemoteFile]:
    """Ask only once. A commit never changes, so later runs stay offline."""
    listing = _read_listing(path)
    if listing is None:
        listing = ask()
        if not any(file.masked for file in listing):  # a later run may have access
            _write_listing(path, listing)
    return listing


def _write_listing(path: Path, listing: list[hub.RemoteFile]) -> None:
    write_atomically(path, msgspec.json.encode(listing))
    write_atomically(path.with_suffix(".sha256"), file_sha256(path).encode())


def _read_listing(path: Path) -> list[hub.RemoteFile] | None:
    """Return None if it is missing or damaged. A damaged one would name files that do not exist."""
    try:
        if path.with_suffix(".sha256").read_bytes() != file_sha256(path).encode():
            return None
        return msgspec.json.decode(path.read_bytes(), type=list[hub.RemoteFile])
    except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
        return None


def pinned_model(model: str, revision: str | None) -> Model:
    """Turn --model and --revision into an absolute folder, or a commit on the hub."""
    folder = expand_home(model)
    if folder.is_dir():
        if revision is not None:
            raise UsageError("--revision does not apply to a local folder. Leave it out.")
        return Model(path=str(folder.resolve()))
    if folder.is_file():
        raise UsageError(
            f"--model {model}: is a single file. Name a folder with the model's config.json,"
            " tokenizer and safetensors. Only servers take a single file, and only a GGUF."
        )
    if not _HUB_ID.fullmatch(model):
        raise UsageError(f"--model {model}: is neither a folder nor an owner/name on Hugging Face.")
    try:
        return Model(id=model, revision=hub.resolve_revision(model, revision))
    except hub.NotOnHubError as error:
        raise UsageError(f"--model {model}: is not a folder, and {error}") from None
