"""The reference checkpoint: from the cache, the hub or a local folder, and always verified."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
from filelock import FileLock

from mlx_referee.errors import UsageError
from mlx_referee.formats.settings import Model, config_setting
from mlx_referee.formats.text import LFS_POINTER
from mlx_referee.models import hub
from mlx_referee.models.model_files import INDEX, is_wanted, require_model, stray_weights
from mlx_referee.progress import Progress
from mlx_referee.storage.cache import cache_area, require_room, use_entry
from mlx_referee.storage.digests import known_sha256
from mlx_referee.storage.files import expand_home, read_file_up_to, write_atomically
from mlx_referee.storage.trees import digest_of, file_sha256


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


def get_checkpoint(model: Model, base_folder: Path, progress: Progress) -> Checkpoint:
    """Fetch and verify a model. A relative path starts at `base_folder`."""
    if model.id is not None and model.revision is not None:
        try:
            checkpoint = _from_hub(model.id, model.revision, progress)
        except hub.NotOnHubError as error:
            raise ModelError("id", str(error)) from None
    else:
        files, strays = _local_files(model, base_folder)
        digests = {name: known_sha256(path) for name, path in (files | strays).items()}
        checkpoint = Checkpoint(files, digest_of(digests))
    if model.sha256 not in (None, checkpoint.sha256):
        raise ModelError(
            "sha256",
            f"the model's files have the digest {checkpoint.sha256}."
            " If you changed the model, put that here and rerun `referee golden`.",
        )
    return checkpoint


def peek_at_model(model: Model, base_folder: Path) -> tuple[int, Path | None]:
    """Return a model's size and its config.json, without fetching or reading its weights.

    A gated model shows anyone its size, but its config.json only to those with access.
    """
    if model.id is None or model.revision is None:
        files, _ = _local_files(model, base_folder)
        return sum(path.stat().st_size for path in files.values()), files["config.json"]
    with _hub_folder(model.id, model.revision) as (folder, remote):
        (config,) = (file for file in remote if file.name == "config.json")
        try:
            hub.fetch(config, folder / config.name, Progress())
        except hub.NotOnHubError:
            return sum(file.size for file in remote), None
        return sum(file.size for file in _without_strays(folder, remote)), folder / config.name


def _local_files(model: Model, base_folder: Path) -> tuple[dict[str, Path], dict[str, Path]]:
    """Return the model's files, and the stray weight files beside them."""
    folder = base_folder / expand_home(model.path or "")
    if not folder.is_dir():
        raise ModelError("path", f"{folder} is not a folder. Correct the path.")
    entries = {path.name: path for path in sorted(folder.iterdir())}
    wanted = {name: path for name, path in entries.items() if is_wanted(name)}
    files = {name: path.resolve() for name, path in wanted.items() if path.is_file()}
    if wanted and all(path.is_symlink() and not path.exists() for path in wanted.values()):
        raise UsageError(
            f"{folder}: its files are links that lead nowhere. Copy the model again with `cp -RL`."
        )
    require_model([name for name in entries if name in files or name not in wanted], folder)
    for name, path in files.items():
        if read_file_up_to(path, len(LFS_POINTER)) == LFS_POINTER:
            raise UsageError(
                f"{folder / name}: is only a git LFS pointer. To fetch the model's files, run"
                " `git lfs install` and then `git lfs pull` in that folder."
            )
    strays = {name: files.pop(name) for name in stray_weights(files, files.get(INDEX), folder)}
    return files, strays


def remote_files(repo: str, revision: str) -> list[hub.RemoteFile]:
    remote = hub.list_files(repo, revision)
    require_model([file.name for file in remote], repo)
    return [file for file in remote if is_wanted(file.name)]


def _without_strays(folder: Path, remote: list[hub.RemoteFile]) -> list[hub.RemoteFile]:
    """Fetch the index, if there is one, and keep only the weights that it lists."""
    files = {file.name: file for file in remote}
    if INDEX in files:
        hub.fetch(files[INDEX], folder / INDEX, Progress())
    strays = stray_weights(files, folder / INDEX if INDEX in files else None, remote[0].repo)
    return [file for file in remote if file.name not in strays]


@contextmanager
def _hub_folder(repo: str, revision: str) -> Iterator[tuple[Path, list[hub.RemoteFile]]]:
    """Lock a model's folder in the cache, and list the files that belong in it."""
    entry = cache_area("models") / repo.replace("/", "--")
    use_entry("models", entry)
    folder = entry / revision
    folder.mkdir(exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        listing = folder.with_suffix(".json")  # a commit never changes, so later runs stay offline
        remote = _stored_listing(listing)
        if not remote or any(file.masked for file in remote):  # the first release stored those
            remote = remote_files(repo, revision)
            if not any(file.masked for file in remote):
                write_atomically(listing, msgspec.json.encode(remote))
                write_atomically(listing.with_suffix(".sha256"), file_sha256(listing).encode())
        yield folder, remote


def _stored_listing(listing: Path) -> list[hub.RemoteFile]:
    """Return nothing if it is damaged, since it would then ask the hub for what it has not."""
    digest = listing.with_suffix(".sha256")
    try:
        if digest.exists() and digest.read_bytes() != file_sha256(listing).encode():
            return []
        return msgspec.json.decode(listing.read_bytes(), type=list[hub.RemoteFile])
    except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
        return []


def _from_hub(repo: str, revision: str, progress: Progress) -> Checkpoint:
    with _hub_folder(repo, revision) as (folder, listing):
        remote = _without_strays(folder, listing)
        missing = sum(hub.bytes_to_fetch(file, folder / file.name) for file in remote)
        require_room(folder, missing, f"Downloading {repo}")
        digests = {file.name: hub.fetch(file, folder / file.name, progress) for file in remote}
    strays = {file.name: file.checksum for file in listing if file not in remote}  # in LFS
    return Checkpoint({name: folder / name for name in digests}, digest_of(digests | strays))


def pinned_model(model: str, revision: str | None) -> Model:
    folder = expand_home(model)
    if folder.is_dir():
        if revision is not None:
            raise UsageError("--revision does not apply to a local folder. Leave it out.")
        return Model(path=str(folder.resolve()))
    if folder.is_file():
        raise UsageError(
            f"--model {model}: is a single file. Name a folder with the model's config.json,"
            " tokenizer and safetensors. mlx-lm cannot load GGUF or .bin weights."
        )
    if not re.fullmatch(r"([A-Za-z0-9][\w.-]{0,95}/)?\w[\w.-]{0,95}", model, re.ASCII):
        raise UsageError(f"--model {model}: is neither a folder nor an owner/name on Hugging Face.")
    try:
        return Model(id=model, revision=hub.resolve_revision(model, revision))
    except hub.NotOnHubError as error:
        raise UsageError(f"--model {model}: is not a folder, and {error}") from None
