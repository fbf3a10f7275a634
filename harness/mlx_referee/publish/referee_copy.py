"""A repository's own copy of the referee: a wheel, and the action that unpacks it on a runner."""

import hashlib
from contextlib import suppress
from pathlib import Path

from mlx_referee.errors import UsageError
from mlx_referee.publish.wheel import WHEEL_NAME, build_wheel
from mlx_referee.storage.files import read_file_up_to
from mlx_referee.storage.templates import render

COPY = ".github/referee"
"""Where a repository gets its own copy of the referee, when no published one is known."""
_ACTION = "action.yml"
_TEXT_FILES = {_ACTION: "copy/action.yml", ".gitignore": "copy/gitignore"}
_SIGN = b"# Written by mlx-referee."
_SOURCE_FOLDERS = ("actions", "fixtures", "harness", "schemas")
_RELEASED_SOURCES = Path(__file__).with_name("released_sources.txt")
"""The `_fingerprint` of each file that a release up to 0.1.0 copied as source."""
_MAX_FILE_BYTES = 1 << 20


def copy_of_the_referee() -> dict[str, bytes]:
    """Return the copy's files by their paths."""
    wheel = build_wheel()
    values = {"wheel": WHEEL_NAME, "sha256": hashlib.sha256(wheel).hexdigest()}
    files = {f"{COPY}/{WHEEL_NAME}": wheel}
    for name, template in _TEXT_FILES.items():
        files[f"{COPY}/{name}"] = render(template, {}, **values).encode()
    return files


def check_replaceable(root: Path) -> None:
    """Refuse if a new copy would overwrite something that no referee wrote."""
    folder = root / COPY
    if _is_borrowed(folder):
        raise UsageError(
            f"{folder}: is a link or a checkout. To go on using it, give --actions ./{COPY}."
        )
    ours = _packed_files(folder)
    for name in (*_TEXT_FILES, WHEEL_NAME):
        path = folder / name
        is_the_same_wheel = name == WHEEL_NAME and path.is_file() and _is_this_wheel(path)
        if path.exists() and path not in ours and not is_the_same_wheel:
            raise UsageError(f"{path}: was not written by the referee. Move it first.")


def check_not_named(root: Path, source: str) -> None:
    """A packed copy has no actions until a step unpacks it, which a named folder does not get."""
    if Path(source) == Path(COPY) and _packed_files(root / COPY):
        raise UsageError(f"--actions {source}: that copy is the default. Leave the flag out.")


def files_of_the_copy(root: Path) -> list[Path]:
    """List what a referee, of any release, wrote there and nobody has changed."""
    folder = root / COPY
    if _is_borrowed(folder):
        return []
    released = set(_RELEASED_SOURCES.read_text().split())
    found = _packed_files(folder)
    for path in _files_in(folder):
        is_bytecode = path.parent.name == "__pycache__" and path.suffix == ".pyc"
        if is_bytecode or _fingerprint(path, folder) in released:
            found.append(path)
    return found


def remove_files(root: Path, paths: list[Path]) -> None:
    """Remove files of the copy, and each of its folders that this leaves empty."""
    for path in paths:
        path.unlink()
    folders = {folder for path in paths for folder in path.parents}
    for folder in sorted(folders, reverse=True):  # a folder comes after what is in it
        if folder.is_relative_to(root / COPY):
            with suppress(OSError):  # it still holds something
                folder.rmdir()


def files_among_the_sources(root: Path) -> list[Path]:
    """List what lies where an earlier release kept its source."""
    folder = root / COPY
    if _is_borrowed(folder):
        return []
    return [path for name in _SOURCE_FOLDERS for path in _files_in(folder / name)]


def _is_borrowed(folder: Path) -> bool:
    return folder.is_symlink() or (folder / ".git").exists()


def _is_this_wheel(path: Path) -> bool:
    wheel = build_wheel()
    return read_file_up_to(path, len(wheel) + 1) == wheel


def _packed_files(folder: Path) -> list[Path]:
    """List the text files that have our sign, and the wheel that the action names."""
    signed = [
        folder / name
        for name in _TEXT_FILES
        if (folder / name).is_file() and read_file_up_to(folder / name, len(_SIGN)) == _SIGN
    ]
    if folder / _ACTION not in signed:
        return signed
    action = read_file_up_to(folder / _ACTION, _MAX_FILE_BYTES).decode(errors="replace")
    return signed + [path for path in folder.glob("mlx_referee-*.whl") if path.name in action]


def _files_in(folder: Path) -> list[Path]:
    """No link is followed, so nothing outside the folder is listed."""
    if folder.is_symlink() or not folder.is_dir():
        return []
    files = []
    for path in sorted(folder.iterdir()):
        if path.is_file() and not path.is_symlink():
            files.append(path)
        else:
            files += _files_in(path)
    return files


def _fingerprint(path: Path, folder: Path) -> str:
    name = bytes(path.relative_to(folder))
    content = read_file_up_to(path, _MAX_FILE_BYTES)
    return hashlib.sha256(name + b"\0" + content).hexdigest()[:16]
