"""The cache between runs, temporary folders that clean up after a kill, and shared locks."""

import atexit
import fcntl
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from mlx_referee.errors import Code, RefereeError, RunError
from mlx_referee.progress import Progress
from mlx_referee.storage.files import expand_home
from mlx_referee.storage.trees import (
    LeftoverError,
    digest_of,
    discard,
    disk_use,
    leftovers_of,
    remove_tree,
    warn_of_leftover,
)

Area = Literal[
    "models", "packages", "files", "transforms", "kernels", "digests", "reports", "temporary"
]
USERS = "users"
"""A folder of links in an entry. While one of them leads anywhere, the entry is not dropped."""
_CLOCK_SKEW_SECONDS = 300
"""How far ahead a file server's clock may be."""
_MACHINE_LOCK = "/tmp/mlx-referee-timing.lock"
_AMONG_THREADS = threading.Lock()
"""A file's lock is polled for, which costs seconds when twenty workers start at once."""
"""Not in TMPDIR, which differs between users and between runners."""


class CacheError(RefereeError, OSError):
    """The cache cannot be written. The message names the variable that moves it."""


@dataclass(frozen=True)
class _AreaLocation:
    folder: Path
    variable: str
    """The environment variable that moves it."""


def _locate(area: Area) -> _AreaLocation:
    models_root = os.environ.get("MLX_REFEREE_MODELS")
    if area == "models" and models_root:
        # A folder of its own, because `clean` empties it.
        folder = expand_home(models_root).resolve() / "mlx-referee-models"
        return _AreaLocation(folder, variable="MLX_REFEREE_MODELS")
    root = os.environ.get("MLX_REFEREE_CACHE") or str(user_cache_path("mlx-referee"))
    return _AreaLocation(expand_home(root).resolve() / area, variable="MLX_REFEREE_CACHE")


def cache_area(area: Area) -> Path:
    """Return an area's folder, and make it if need be."""
    location = _locate(area)
    folder = location.folder
    try:
        folder.mkdir(parents=True, exist_ok=True)
        problem = None if os.access(folder, os.W_OK) else "it is read-only"
    except OSError as error:
        problem = error.strerror
    if problem:
        raise CacheError(
            f"The cache cannot be kept in {folder} ({problem})."
            f" Set {location.variable} to a writable folder."
        )
    return folder


def area_lock(area: Area) -> FileLock:
    """Return the lock to hold while adding or removing an area's entries."""
    return FileLock(cache_area(area).with_suffix(".lock"))


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """Make a private folder in the cache. If its owner is killed, the next caller removes it."""
    remove_abandoned()
    with _AMONG_THREADS, area_lock("temporary"):
        holder = Path(tempfile.mkdtemp(dir=cache_area("temporary"), prefix=""))
        owner = FileLock(holder / "owner.lock")
        owner.acquire()
    try:
        folder = holder / "t"
        folder.mkdir()
        yield folder
    finally:
        with _AMONG_THREADS, area_lock("temporary"):
            _remove_holder(holder)
            owner.release()


def remove_abandoned() -> None:
    """Remove what killed commands left. Where there is no cache yet, make none."""
    if not _locate("temporary").folder.is_dir():
        return
    with _AMONG_THREADS, area_lock("temporary"):
        for holder in cache_area("temporary").iterdir():
            if not holder.is_dir():
                continue
            try:
                with suppress(Timeout), FileLock(holder / "owner.lock", timeout=0):
                    _remove_holder(holder)
            except OSError as error:  # it is another account's, or it cannot be changed
                warn_of_leftover(holder, str(error.strerror))


def remove_with(temporary: Path, other: Path) -> None:
    """Have a folder elsewhere removed along with one that `temporary_folder` made."""
    _new_link(temporary.parent, "also", other)


def remove_private(folder: Path) -> None:
    """Remove hidden data. Until all of it is gone, every later command tries again, and warns."""
    if not remove_tree(folder):
        with temporary_folder() as temporary:
            _new_link(temporary.parent, "left", leftovers_of(folder))


def _new_link(holder: Path, kind: Literal["also", "left", "marked"], target: Path) -> Path:
    link = holder / f"{kind}-{os.urandom(8).hex()}"
    link.symlink_to(target)
    return link


@contextmanager
def removed_if_killed(folder: Path) -> Iterator[None]:
    """Have the next command remove a folder, if this process is killed within the block.

    A mark beside the folder shows that the place is still ours, and not a user's by then.
    """
    with temporary_folder() as temporary:
        link = _new_link(temporary.parent, "marked", folder)
        mark = _mark_for(link)
        mark.touch()
        try:
            yield
        finally:
            mark.unlink(missing_ok=True)


def _mark_for(link: Path) -> Path:
    return link.readlink().with_name(f".{link.name}")


def _remove_holder(holder: Path) -> None:
    """Remove a temporary folder's parent, and the folders elsewhere that its links name.

    While any of those is left, the holder stays, so that the next command tries again.
    """
    gone = [_remove_marked(link) for link in list(holder.glob("marked-*"))]
    gone += [_remove_linked(link) for link in list(holder.glob("also-*"))]
    gone += [discard(link.readlink()) for link in holder.glob("left-*")]
    if all(gone):
        discard(holder)
    else:
        for folder in (holder / "t", *holder.glob("moved-*")):
            discard(folder)


def _remove_marked(link: Path) -> bool:
    """Free the place of a killed run's folder. Say whether that is done."""
    folder = link.readlink()
    mark = _mark_for(link)
    if not mark.exists():
        return True
    try:
        if not remove_tree(folder):
            _new_link(link.parent, "left", leftovers_of(folder))
    except LeftoverError:
        return discard(folder)
    link.unlink()  # a later run may use the place, even if the mark has to stay
    return discard(mark)


def _remove_linked(link: Path) -> bool:
    """Move the folder into the link's holder first, and say whether it is gone.

    Under macOS's folder for temporary files, nobody may remove a `TemporaryItems`.
    """
    folder = link.readlink()
    with suppress(OSError):  # it is gone already, or on another disk
        folder.rename(link.with_name(f"moved-{link.name}"))
    return discard(folder)


def use_entry(area: Area, entry: Path) -> None:
    """Make an entry if need be, and keep it from being dropped until this process ends."""
    user = _folder_of_this_process(cache_area("temporary"))
    with area_lock(area):
        _make_folder(entry)
        add_user(entry, user)


def _make_folder(path: Path) -> None:
    """Make a folder of the cache, in place of any file or dangling link that has its name."""
    if not path.is_dir():
        remove_tree(path)
        path.mkdir()


def keep_for(user: Path, paths: Collection[Path]) -> None:
    """Keep the models and packages that hold these paths, while the folder `user` exists."""
    areas: tuple[Area, ...] = ("models", "packages")
    for area in areas:
        root = _locate(area).folder
        inside = [path.relative_to(root) for path in paths if path.is_relative_to(root)]
        entry_names = {path.parts[0] for path in inside}
        for name in entry_names:
            with area_lock(area):
                add_user(root / name, user)


def add_user(entry: Path, user: Path) -> None:
    """Keep an entry for as long as the folder `user` is there. The caller holds the area's lock."""
    users = entry / USERS
    _make_folder(users)
    for link in users.iterdir():
        if not _is_there(link):
            with suppress(OSError):  # a link that leads nowhere keeps nothing
                link.unlink()
    new_link = users / digest_of(str(user))
    with suppress(FileExistsError):
        new_link.symlink_to(user.absolute())
    os.utime(entry)


def _is_there(user: Path) -> bool:
    try:
        return user.is_dir()
    except PermissionError:  # another account's, in a folder of models that both share
        return True


@cache
def _folder_of_this_process(area: Path) -> Path:
    """Return a temporary folder that lasts until the exit. There is one for each cache."""
    until_exit = ExitStack()
    atexit.register(until_exit.close)
    return until_exit.enter_context(temporary_folder())


def keep_newest(area: Area, count: int) -> None:
    """Drop all but the most recently used idle entries. The caller holds the area's lock."""
    for entry in _idle_entries(area)[count:]:
        discard(entry)


def keep_bytes(area: Area, most: float) -> None:
    """Keep the most recently used idle entries that fit. The caller holds the area's lock."""
    room = most
    for entry in _idle_entries(area):
        size = disk_use(entry)
        if size > room:
            discard(entry)
        else:
            room -= size


def make_room(folder: Path, size: float) -> int:
    """Drop idle transforms on `folder`'s disk until `size` bytes are free. Return what is free."""
    with area_lock("transforms"):
        for entry in reversed(_idle_entries("transforms")):
            lacks_room = shutil.disk_usage(folder).free < size
            if lacks_room and entry.lstat().st_dev == folder.stat().st_dev:
                discard(entry)
    return shutil.disk_usage(folder).free


def require_room(folder: Path, size: float, purpose: str) -> None:
    free = make_room(folder, size)
    if free < size:
        raise RunError(
            Code.ENVIRONMENT_BROKEN,
            f"{purpose} needs {size / 1e9:,.1f} GB, and {folder} has {free / 1e9:,.1f} GB free."
            " Free some space, or set MLX_REFEREE_CACHE or MLX_REFEREE_MODELS to a larger disk.",
        )


def last_used(path: Path) -> int:
    """Return when an entry was last used. One that is dated in the future counts as the oldest.

    Otherwise it would outrank every new entry, and those would be dropped as they were made.
    """
    modified = path.lstat().st_mtime_ns
    latest_credible = time.time_ns() + _CLOCK_SKEW_SECONDS * 10**9
    return 0 if modified > latest_credible else modified


def _idle_entries(area: Area) -> list[Path]:
    """List the entries that no run is using, the most recently used first."""
    entries = sorted(cache_area(area).iterdir(), key=last_used, reverse=True)
    return [entry for entry in entries if not _is_in_use(entry)]


def _is_in_use(entry: Path) -> bool:
    return any(_is_there(user) for user in entry.glob(f"{USERS}/*"))


@contextmanager
def machine_lock(progress: Progress) -> Iterator[None]:
    """Allow one timed run or transform at a time, whichever user or runner starts it."""
    path = Path(os.environ.get("MLX_REFEREE_LOCK") or _MACHINE_LOCK)
    with suppress(FileExistsError):
        created = os.open(path, os.O_CREAT | os.O_EXCL)
        os.fchmod(created, 0o444)
        os.close(created)
    with holding(path, lambda: progress.stage("Waiting for another timed run on this machine")):
        yield


@contextmanager
def holding(path: Path, before_waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Lock a file read-only. filelock would write, which fails if another user owns it."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            before_waiting()
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
