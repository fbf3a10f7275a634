"""The reference checkpoint: from the cache, the hub or a local folder, and always verified."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec
from filelock import FileLock

from mlx_referee.errors import UsageError
from mlx_referee.formats.challenge import FILE_NAME, Model
from mlx_referee.formats.settings import config_setting
from mlx_referee.progress import Progress
from mlx_referee.services import hub
from mlx_referee.storage.cache import cache_area, require_room
from mlx_referee.storage.digests import known_sha256
from mlx_referee.storage.files import write_atomically
from mlx_referee.storage.trees import digest_of

# What mlx-lm reads, less the Python files: a checkpoint's own code never runs.
_WEIGHTS = "model*.safetensors"
_WANTED = (_WEIGHTS, "*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt")


@dataclass(frozen=True)
class Checkpoint:
    files: dict[str, Path]
    sha256: str

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.files.values())

    def setting(self, *names: str) -> int | None:
        return config_setting(self.files["config.json"], *names)


def get_checkpoint(model: Model, challenge_folder: Path, progress: Progress) -> Checkpoint:
    source = challenge_folder / FILE_NAME
    if model.id is not None and model.revision is not None:
        try:
            checkpoint = _from_hub(model.id, model.revision, progress)
        except hub.NotOnHubError as error:
            raise UsageError(f"{source}: model.id: {error}") from None
    else:
        files = _local_files(model, challenge_folder)
        digests = {name: known_sha256(path) for name, path in files.items()}
        checkpoint = Checkpoint(files, digest_of(digests))
    if model.sha256 not in (None, checkpoint.sha256):
        raise UsageError(
            f"{source}: model.sha256: the model's files have the digest {checkpoint.sha256}."
            " If you changed the model, put that here and rerun `referee golden`."
        )
    return checkpoint


def peek_at_model(model: Model, challenge_folder: Path) -> tuple[int, Path | None]:
    """Return a model's size and its config.json, without fetching or reading its weights.

    A gated model shows anyone its size, but its config.json only to those with access.
    """
    if model.id is None or model.revision is None:
        files = _local_files(model, challenge_folder)
        return sum(path.stat().st_size for path in files.values()), files["config.json"]
    with _hub_folder(model.id, model.revision) as (folder, remote):
        (config,) = (file for file in remote if file.name == "config.json")
        size = sum(file.size for file in remote)
        try:
            hub.fetch(config, folder / config.name, Progress())
        except hub.NotOnHubError:
            return size, None
    return size, folder / config.name


def _local_files(model: Model, challenge_folder: Path) -> dict[str, Path]:
    folder = challenge_folder / Path(model.path or "").expanduser()
    if not folder.is_dir():
        source = challenge_folder / FILE_NAME
        raise UsageError(f"{source}: model.path: {folder} is not a folder. Correct the path.")
    files = {p.name: p.resolve() for p in folder.iterdir() if _wanted(p.name) and p.is_file()}
    _require_model(list(files), folder)
    return files


def remote_files(repo: str, revision: str) -> list[hub.RemoteFile]:
    remote = [file for file in hub.list_files(repo, revision) if _wanted(file.name)]
    _require_model([file.name for file in remote], repo)
    return remote


@contextmanager
def _hub_folder(repo: str, revision: str) -> Iterator[tuple[Path, list[hub.RemoteFile]]]:
    """Lock a model's folder in the cache, and list the files that belong in it."""
    folder = cache_area("models") / repo.replace("/", "--") / revision
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        listing = folder.with_suffix(".json")  # a commit never changes, so later runs stay offline
        try:
            remote = msgspec.json.decode(listing.read_bytes(), type=list[hub.RemoteFile])
        except (FileNotFoundError, msgspec.DecodeError):
            remote = []
        if not remote or any(file.masked for file in remote):  # the first release stored those
            remote = remote_files(repo, revision)
            if not any(file.masked for file in remote):
                write_atomically(listing, msgspec.json.encode(remote))
        yield folder, remote


def _from_hub(repo: str, revision: str, progress: Progress) -> Checkpoint:
    with _hub_folder(repo, revision) as (folder, remote):
        missing = sum(hub.bytes_to_fetch(file, folder / file.name) for file in remote)
        require_room(folder, missing, f"Downloading {repo}")
        digests = {file.name: hub.fetch(file, folder / file.name, progress) for file in remote}
    return Checkpoint({name: folder / name for name in digests}, digest_of(digests))


def _wanted(name: str) -> bool:
    plain = "/" not in name and not name.startswith(".")
    return plain and any(fnmatchcase(name, pattern) for pattern in _WANTED)


def _require_model(names: list[str], where: object) -> None:
    if "config.json" not in names or not any(fnmatchcase(name, _WEIGHTS) for name in names):
        raise UsageError(
            f"{where}: has no config.json or no {_WEIGHTS}, so mlx-lm cannot load it."
            " Convert the model with `mlx_lm.convert`."
        )
