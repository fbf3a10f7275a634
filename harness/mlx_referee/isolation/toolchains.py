"""Finds the compilers that `worker.toolchains` names, and says what a transform needs of them."""

import glob
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from mlx_referee.errors import Code, RunError
from mlx_referee.storage.cache import temporary_folder
from mlx_referee.storage.files import expand_home

_XCRUN = Path("/usr/bin/xcrun")
_OFFLINE = {"CARGO_NET_OFFLINE": "true", "GOPROXY": "off"}
"""With no network, these would retry for a long time before they said so."""


class ToolchainError(RunError):
    """A toolchain is missing, broken or unsafe. It is never a submission's fault."""

    def __init__(self, entry: str, fault: str) -> None:
        super().__init__(Code.ENVIRONMENT_BROKEN, f"worker.toolchains: {entry!a} {fault}")


@dataclass(frozen=True)
class Toolchain:
    """Where an entry of `worker.toolchains` is on this machine."""

    entry: str
    program: Path | None = None
    """None if the entry is a folder, such as one of headers."""
    folder: Path | None = None
    """What has to be mounted. None for a program that every worker can read already."""
    sdk: Path | None = None
    """The headers and libraries of Apple's compilers, which lie apart from them."""
    further_folders: tuple[Path, ...] = ()
    """A system program's files under `share`, or a folder by the link that named it."""

    @property
    def name(self) -> str:
        return Path(self.entry).name

    @property
    def mounts(self) -> list[Path]:
        return [path for path in (self.folder, self.sdk, *self.further_folders) if path is not None]


@dataclass(frozen=True)
class AdmittedToolchain:
    """One that was found to hold nothing private, and to start in the sandbox."""

    toolchain: Toolchain
    version: str
    stamp: str
    """It changes with any of the toolchain's files, also where the version does not."""


@dataclass(frozen=True)
class BuildTools:
    """What a worker that builds gets beyond what every worker does."""

    read_only: tuple[Path, ...] = ()
    command_folders: tuple[Path, ...] = ()
    """These come first on its PATH."""
    environment: Mapping[str, str] = field(default_factory=dict, hash=False)


def find_toolchain(entry: str, system_paths: Sequence[Path]) -> Toolchain:
    """`system_paths` are those that the sandbox shows to every worker."""
    path = expand_home(entry)
    if path.is_absolute() and os.path.isdir(path):  # noqa: PTH112 - Path's may raise
        return _folder_toolchain(entry, path, system_paths)
    found = shutil.which(path)
    if found is None:
        if "/" in entry:
            raise ToolchainError(entry, "is neither a program nor a folder here. Install it there.")
        raise ToolchainError(entry, "is not on PATH. Install it, or give its full path.")
    program = Path(found).absolute()
    sdk = None
    if _is_rustup_proxy(program):
        program = _ask_for_path(entry, [str(program.with_name("rustup")), "which", program.name])
    elif sys.platform == "darwin" and program.parent == _XCRUN.parent:  # a stub for Xcode's
        sdk = _ask_for_path(entry, [str(_XCRUN), "--show-sdk-path"]).resolve()
        program = _ask_for_path(entry, [str(_XCRUN), "--find", program.name])

    real = program.resolve()
    if _is_within(real, system_paths):
        is_visible = _is_within(program.parent.resolve(), system_paths)
        program = program if is_visible else real
        return Toolchain(entry, program=program, sdk=sdk, further_folders=_shared_files(program))
    folder = real.parent.parent if real.parent.name == "bin" else real.parent
    # One file may be several compilers, such as clang and clang++, so the name has to stay.
    named = real.with_name(program.name)
    program = named if _is_same(named, real) else real
    return Toolchain(entry, program=program, folder=folder, sdk=sdk)


def _folder_toolchain(entry: str, path: Path, system_paths: Sequence[Path]) -> Toolchain:
    """A transform knows it only by the path that was written, which may lead through a link."""
    real = path.resolve()
    is_shown = path == real or any(path.is_relative_to(each) for each in system_paths)
    return Toolchain(entry, folder=real, further_folders=() if is_shown else (path,))


def _shared_files(program: Path) -> tuple[Path, ...]:
    """Find folders such as /usr/share/cmake-3.25, without which CMake and Go build nothing."""
    share = program.parent.resolve().with_name("share")
    candidates = [share / program.name, *share.glob(f"{glob.escape(program.name)}-*")]
    return tuple(sorted(folder for folder in candidates if folder.is_dir()))


def _is_rustup_proxy(program: Path) -> bool:
    """A proxy lies beside Cargo's credentials, and the compiler that it starts lies elsewhere."""
    return _is_same(program, program.with_name("rustup"))


def _is_same(first: Path, second: Path) -> bool:
    return first.exists() and second.exists() and first.samefile(second)


def _is_within(path: Path, folders: Sequence[Path]) -> bool:
    return any(path.is_relative_to(folder.resolve()) for folder in folders)


def _ask_for_path(entry: str, command: list[str]) -> Path:
    """Ask from the root folder, so that no file in a checkout can choose the answer."""
    env = {**os.environ, "RUSTUP_AUTO_INSTALL": "0"}
    try:
        reply = subprocess.run(
            command, cwd="/", env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=60
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ToolchainError(entry, f"cannot be found ({error}). Give its full path.") from None
    if reply.returncode:
        said = reply.stderr.decode(errors="replace").strip()
        raise ToolchainError(entry, f"is not installed. `{shlex.join(command)}` says:\n{said}")
    return Path(os.fsdecode(reply.stdout.strip()))


def python_headers() -> list[Path]:
    """List the folders of Python.h and pyconfig.h, if they are installed."""
    folders = {Path(sysconfig.get_path(name)).resolve() for name in ("include", "platinclude")}
    return sorted(folder for folder in folders if any(folder.glob("[Pp]y*.h")))


@contextmanager
def build_tools(toolchains: Sequence[Toolchain]) -> Iterator[BuildTools | None]:
    """Make each compiler a command by its name, whatever else of that name a folder holds."""
    if not toolchains:
        yield None
        return
    with temporary_folder() as commands:
        read_only = [commands, *python_headers()]
        command_folders = [commands]
        environment = dict(_OFFLINE)
        for toolchain in toolchains:
            read_only += toolchain.mounts
            if toolchain.sdk:
                environment["SDKROOT"] = str(toolchain.sdk)
            if toolchain.program:
                _write_command(commands / toolchain.name, toolchain.program)
            if toolchain.program and toolchain.folder:  # for its linker, and its build tool
                command_folders.append(toolchain.program.parent)
        yield BuildTools(
            read_only=tuple(dict.fromkeys(read_only)),
            command_folders=tuple(command_folders),
            environment=environment,
        )


def _write_command(command: Path, program: Path) -> None:
    """Write a script, and not a link: nvcc looks for its parts beside the path that started it."""
    command.write_bytes(os.fsencode(f'#!/bin/sh\nexec {shlex.quote(str(program))} "$@"\n'))
    command.chmod(0o755)
