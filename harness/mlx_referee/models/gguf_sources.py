"""Finds the GGUF that a user names, on this machine or on Hugging Face, and all of its parts."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mlx_referee.errors import UsageError
from mlx_referee.formats.input_warnings import listed
from mlx_referee.models import hub
from mlx_referee.models.checkpoints import kept_listing, locked_folder
from mlx_referee.models.gguf_header import MAGIC, GgufHeader, read_header
from mlx_referee.models.gguf_model import derived_files, faults_of, require_every_part, weight_names
from mlx_referee.progress import Progress
from mlx_referee.storage.cache import require_room
from mlx_referee.storage.digests import known_sha256
from mlx_referee.storage.files import expand_home, read_file_up_to
from mlx_referee.storage.trees import digest_of

MAX_PARTS = 1000
_ON_HUB = re.compile(
    r"(?P<repo>[A-Za-z0-9][\w.-]{0,95}/\w[\w.-]{0,95})"
    r"(@(?P<revision>refs/pr/[0-9]+|[^/:]+))?"
    r"(/(?P<path>.+\.gguf)|:(?P<tag>[\w.-]{1,64}))",
    re.ASCII | re.IGNORECASE,
)
_PART = re.compile(r"(?P<stem>.*)-[0-9]{5}-of-(?P<count>[0-9]{5})\.gguf")
_COMPANIONS = ("mmproj", "imatrix")
"""These are GGUF files too, and are named for a type, but hold no language model."""


@dataclass(frozen=True)
class GgufFiles:
    files: dict[str, Path]
    revision: str | None = None


def names_a_gguf(name: str) -> bool:
    """A file counts whatever its name, since Ollama keeps its models under their digests."""
    path = expand_home(name)
    if os.path.isdir(path):  # noqa: PTH112 - Path's raises on a name that is too long
        return False
    if name.lower().endswith(".gguf") or _ON_HUB.fullmatch(name):
        return True
    return _is_file(path) and read_file_up_to(path, len(MAGIC)) == MAGIC


def fetch_gguf(name: str, progress: Progress, *, with_weights: bool = True) -> GgufFiles:
    """Return a GGUF as the files of a model's folder. Without weights, only its header is read."""
    path = expand_home(name)
    on_hub = _ON_HUB.fullmatch(name)
    if _is_file(path):
        with faults_of(path):
            return GgufFiles(_local_files(path, with_weights))
    if on_hub is None:
        raise UsageError(
            f"--model {name}: is not a file. Check the path. One on Hugging Face is named as"
            " owner/name/file.gguf, or as owner/name:Q8_0."
        )
    try:
        with faults_of(name):
            return _from_hub(on_hub, progress, with_weights)
    except hub.NotOnHubError as error:
        raise UsageError(f"--model {name}: is not a file, and {error}") from None


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - Path's raises on a name that is too long


def _part_names(name: str) -> list[str]:
    """Name every part of a model, from any one of them."""
    part = _PART.fullmatch(name)
    if part is None:
        return [name]
    count = int(part["count"])
    if not 1 <= count <= MAX_PARTS:
        raise UsageError(f"{name}: a GGUF may have from 1 to {MAX_PARTS:,} parts.")
    return [f"{part['stem']}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def _local_files(path: Path, with_weights: bool) -> dict[str, Path]:
    parts = [path.with_name(name) for name in _part_names(path.name)]
    if missing := [part.name for part in parts if not part.is_file()]:
        raise UsageError(f"{path}: lacks the part {listed(missing)}. Download the model again.")
    return _model_files(parts, [str(part) for part in parts], with_weights)


def _model_files(
    parts: Sequence[Path], titles: Sequence[str], with_weights: bool
) -> dict[str, Path]:
    """The headers come first, so that a large file that is cut short is refused at once."""
    headers = []
    for part, title in zip(parts, titles, strict=True):
        with faults_of(title), part.open("rb") as stream:
            headers.append(read_header(stream, part.stat().st_size))
    require_every_part(headers)
    files = derived_files([known_sha256(part) for part in parts], lambda: headers)
    if with_weights:
        for name, part in zip(weight_names(len(parts)), parts, strict=True):
            files[name] = part.resolve()
    return files


def _from_hub(named: re.Match[str], progress: Progress, with_weights: bool) -> GgufFiles:
    repo = named["repo"]
    revision = hub.resolve_revision(repo, named["revision"])
    with locked_folder(repo, revision) as folder:
        listing = kept_listing(
            folder.with_suffix(".tree.json"), lambda: hub.list_files(repo, revision, recursive=True)
        )
        parts = _listed_parts(named, listing)
        if not with_weights:
            # No checksum covers a header alone, so what it gives is cached apart.
            identities = [f"{repo}@{revision}/{part.name}" for part in parts]
            return GgufFiles(derived_files(identities, partial(_remote_headers, parts)), revision)
        paths = {part: folder / f"{digest_of(part.name)}.gguf" for part in parts}
        missing_bytes = sum(hub.bytes_to_fetch(part, path) for part, path in paths.items())
        require_room(folder, missing_bytes, f"Downloading {repo}")
        for part, path in paths.items():
            hub.fetch(part, path, progress)
    titles = [f"{repo}/{part.name}" for part in parts]
    return GgufFiles(_model_files(list(paths.values()), titles, with_weights), revision)


def _remote_headers(parts: Sequence[hub.RemoteFile]) -> list[GgufHeader]:
    headers = [hub.read_start(part, partial(read_header, file_bytes=part.size)) for part in parts]
    require_every_part(headers)
    return headers


def _listed_parts(named: re.Match[str], listing: Sequence[hub.RemoteFile]) -> list[hub.RemoteFile]:
    repo = named["repo"]
    by_name = {file.name: file for file in listing if file.name.lower().endswith(".gguf")}
    if not by_name:
        raise UsageError(f"{repo}: has no GGUF file. Name a repository that has one.")
    models = sorted({_part_names(name)[0] for name in by_name})
    if named["path"]:
        chosen = [named["path"]] if named["path"] in by_name else []
    else:
        chosen = [name for name in models if _is_of_type(name, named["tag"])]
    if len(chosen) != 1:
        amount = "more than one" if chosen else "no"
        raise UsageError(
            f"{repo}: has {amount} GGUF for {named['path'] or named['tag']}. Name one of"
            f" {listed(chosen or models)}, as {repo}/FILE."
        )
    names = _part_names(chosen[0])
    if missing := [name for name in names if name not in by_name]:
        raise UsageError(f"{repo}: lacks the part {listed(missing)}. Name another file.")
    return [by_name[name] for name in names]


def _is_of_type(name: str, tag: str) -> bool:
    """F16 does not name BF16, nor Q4_K Q4_K_M."""
    if any(word in name.lower() for word in _COMPANIONS):
        return False
    return bool(re.search(rf"(^|[-_./]){re.escape(tag)}[-./]", name, re.IGNORECASE))
