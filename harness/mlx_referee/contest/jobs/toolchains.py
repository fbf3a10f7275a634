"""Admits a challenge's toolchains: each holds nothing private, and works in the sandbox."""

import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from mlx_referee.errors import Code, RunError
from mlx_referee.formats.private import BUNDLE_NAME
from mlx_referee.formats.types import as_label
from mlx_referee.isolation.launcher import Launcher
from mlx_referee.isolation.sandbox import Sandbox
from mlx_referee.isolation.seatbelt import Seatbelt
from mlx_referee.isolation.toolchains import (
    AdmittedToolchain,
    Toolchain,
    ToolchainError,
    build_tools,
    find_toolchain,
)
from mlx_referee.storage.cache import cache_area
from mlx_referee.storage.digests import known_sha256
from mlx_referee.storage.files import expand_home, write_atomically
from mlx_referee.storage.trees import content_digest, digest_of

MAX_FILES = 500_000
NO_OFFICIAL_BUILDS = (
    "worker.toolchains: an official run on macOS cannot have any, because a process that a build"
    " starts there could outlive it. Run it on Linux, or remove the key."
)
_VERSION_SECONDS = 120
_REMEDY = "A transform could read that. Install the toolchain in a folder of its own."
_CREDENTIAL_PLACES = (
    "~/.aws ~/.cache/huggingface ~/.cargo/credentials.toml ~/.config/gcloud ~/.config/gh ~/.docker"
    " ~/.gnupg ~/.kube ~/.local/share/keyrings ~/.ssh ~/Library/Keychains /etc/ssh /proc /run"
)
_CREDENTIAL_VARIABLES = (
    "AWS_CONFIG_FILE AWS_SHARED_CREDENTIALS_FILE GH_CONFIG_DIR HF_HOME HF_TOKEN_PATH RUNNER_TEMP"
)
"""Each names a place that has credentials. A workflow's runner keeps a job's token in the last."""
_CREDENTIAL_FOLDERS = frozenset({".aws", ".git", ".gnupg", ".ssh"})
"""A workflow's checkout leaves its token in .git."""
_CREDENTIAL_FILES = frozenset(
    {".credentials", ".git-credentials", ".netrc", ".pypirc", "credentials", "credentials.toml"}
)


def admit_toolchains(
    launcher: Launcher, private_places: Mapping[str, Path], official: bool
) -> list[AdmittedToolchain]:
    entries = launcher.settings.toolchains
    if entries and official and not can_build_officially(launcher.sandbox):
        raise RunError(Code.NO_SANDBOX, NO_OFFICIAL_BUILDS)
    return [admit_toolchain(entry, launcher, private_places) for entry in entries]


def can_build_officially(sandbox: Sandbox) -> bool:
    return not isinstance(sandbox, Seatbelt)


def admit_toolchain(
    entry: str, launcher: Launcher, private_places: Mapping[str, Path]
) -> AdmittedToolchain:
    """`private_places` has the run's own folders, by the words that an error calls them."""
    toolchain = find_toolchain(entry, launcher.sandbox.system_paths())
    states = []
    if toolchain.program:
        states.append(_file_state(toolchain.program, toolchain.program.stat()))
    for folder in toolchain.mounts:
        if fault := _overlap(folder, private_places):
            raise ToolchainError(entry, f"is refused: its folder, {folder}, {fault}. {_REMEDY}")
    try:
        for folder in toolchain.mounts:
            states += _checked_file_states(entry, folder)
        version = _version_of(toolchain, launcher)
    except PermissionError as error:
        fault = f"has a part that cannot be read, {error.filename}. Make it readable."
        raise ToolchainError(entry, fault) from None
    return AdmittedToolchain(toolchain, version, stamp=digest_of([version, sorted(states)]))


def _overlap(folder: Path, private_places: Mapping[str, Path]) -> str | None:
    """Say what private place a folder holds, or lies in. It may lie in the home folder."""
    if _holds(folder, Path.home()):
        return "holds the home folder"
    own_places = [
        *private_places.items(),
        ("the cache", cache_area("temporary").parent),
        ("the cache", cache_area("models")),
    ]
    for name, place in own_places:
        if _holds(folder, place):
            return f"holds {name}"
        if _holds(place, folder):
            return f"lies in {name}"
    for place in _credential_places():
        if _holds(folder, place):
            return f"holds a place for credentials, {place}"
    return None


def _credential_places() -> list[Path]:
    named = [os.environ.get(variable) for variable in _CREDENTIAL_VARIABLES.split()]
    return [expand_home(place) for place in [*_CREDENTIAL_PLACES.split(), *named] if place]


def _holds(outer: Path, inner: Path) -> bool:
    """Compare what the paths lead to, since a bind mount or a Mac's disk gives one two names."""
    if not os.path.exists(outer):  # noqa: PTH110 - Path's raises where it may not look
        return False
    real = Path(os.path.realpath(inner))
    existing = filter(os.path.exists, (real, *real.parents))
    return any(outer.samefile(path) for path in existing)


def _checked_file_states(entry: str, folder: Path) -> Iterator[str]:
    """Yield the state of everything in a folder, and refuse what a transform must not reach."""
    for count, path in enumerate(folder.rglob("*"), start=1):
        if count > MAX_FILES:
            raise ToolchainError(
                entry, f"is refused: {folder} has over {MAX_FILES:,} files. Name a smaller folder."
            )
        info = path.lstat()
        if kind := _private_kind(path.name, info.st_mode):
            raise ToolchainError(entry, f"is refused: it holds {kind}, {path}. {_REMEDY}")
        yield _file_state(path, info)


def _private_kind(name: str, mode: int) -> str | None:
    if stat.S_ISLNK(mode):  # it leads nowhere that is not mounted
        return None
    if stat.S_ISDIR(mode):
        return "credentials" if name in _CREDENTIAL_FOLDERS else None
    if not stat.S_ISREG(mode):  # these work on a read-only mount too
        return "a socket, a pipe or a device"
    if name in _CREDENTIAL_FILES:
        return "credentials"
    # A run without --private does not know where the store is.
    return "a store's hidden data" if BUNDLE_NAME.fullmatch(name.rpartition("-")[2]) else None


def _file_state(path: Path, info: os.stat_result) -> str:
    return f"{path} {info.st_size} {info.st_mtime_ns}"


def _version_of(toolchain: Toolchain, launcher: Launcher) -> str:
    """Ask a compiler in the sandbox, which also shows that it starts there."""
    if toolchain.program is None:
        assert toolchain.folder is not None
        return f"files {content_digest(toolchain.folder, known_sha256)[:16]}"
    try:
        with (
            build_tools([toolchain]) as tools,
            replace(launcher, build_tools=tools).trusted("toolchain") as worker,
        ):
            return as_label(worker.call("version", str, _VERSION_SECONDS, name=toolchain.name))
    except RunError as error:
        raise ToolchainError(
            toolchain.entry,
            f"gives no version in the sandbox. If {toolchain.program} only starts another program,"
            f" give that one's full path.\n{error.detail}",
        ) from None


def write_toolchains(path: Path, toolchains: Sequence[AdmittedToolchain]) -> None:
    """Keep them for the run's later jobs, which may have another PATH and must mount no others."""
    write_atomically(path, msgspec.json.encode(toolchains, enc_hook=str))


def read_toolchains(path: Path) -> list[AdmittedToolchain]:
    return msgspec.json.decode(
        path.read_bytes(), type=list[AdmittedToolchain], dec_hook=lambda _, text: Path(text)
    )
