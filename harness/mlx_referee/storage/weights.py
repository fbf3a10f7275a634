"""The cache of transforms' outputs, in which equal files are stored once.

A side's weights are a folder of links. A file that equals one of the reference model's leads to
that one. The others lead into an entry that is named after their contents:

    files/     what the links lead to; workers get it read-only
    outputs/   for each transform that made these files, all that it made
    users/     a link to each folder of weights that needs them
"""

import json
import math
import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from mlx_referee.storage import trees
from mlx_referee.storage.cache import add_user, area_lock, cache_area, keep_bytes, last_used
from mlx_referee.storage.digests import forget_oldest, known_sha256, move_known
from mlx_referee.storage.files import write_atomically

IDLE_BYTES = 20e9
"""How much the cache keeps, beyond what runs are using."""
_OUTPUTS_PER_ENTRY = 64
_LARGEST_PROGRAM_BYTES = 256e6


class StoredFile(msgspec.Struct, frozen=True):
    sha256: str
    size: int
    original: str | None
    """The name of the reference model's file that it equals, if any."""
    executable: bool = False

    @property
    def identity(self) -> object:
        """What tells it from another file. A program is not the same as its bytes."""
        return [self.sha256, "executable"] if self.executable else self.sha256


Output = dict[str, StoredFile]


def describe_output(folder: Path, reference: Path, max_bytes: float) -> Output:
    """Check and hash what a transform wrote. Its worker must be dead, or it could change that."""
    if folder.is_symlink() or not folder.is_dir():
        raise trees.TreeError("the folder itself was replaced")
    originals = {link.name: link.resolve() for link in reference.iterdir()}
    original_by_link_text: dict[str, str] = {}
    for name, file in originals.items():
        original_by_link_text[str(file)] = name
        original_by_link_text[str(reference / name)] = name
    sizes = {name: file.stat().st_size for name, file in originals.items()}

    def describe(path: Path) -> StoredFile:
        linked = original_by_link_text.get(str(path.readlink())) if path.is_symlink() else None
        if linked is not None:
            return StoredFile(known_sha256(originals[linked]), sizes[linked], original=linked)
        digest = trees.file_sha256(path)
        size = path.stat().st_size
        if _is_executable(path):
            return StoredFile(digest, size, original=None, executable=True)
        for name in sorted(originals):
            if sizes[name] == size and known_sha256(originals[name]) == digest:
                return StoredFile(digest, size, original=name)
        return StoredFile(digest, size, original=None)

    names = trees.list_files(
        folder, max_bytes, hard_links=False, link_targets=original_by_link_text
    )
    return {name: describe(folder / name) for name in names}


def names_its_folder(output: Output, folder: Path) -> bool:
    """Say whether a program or a listing has the folder's path in it, as a linker's -rpath does."""
    name = os.fsencode(folder.name)
    return any(
        name in (folder / path).read_bytes()
        for path, file in output.items()
        if file.original is None and file.size <= _LARGEST_PROGRAM_BYTES
    )


def store(key: str, output: Output, folder: Path, reference: Path, trusted: bool) -> None:
    """Move a transform's own files from `folder` into the cache, and leave links in their place.

    A `trusted` transform's files replace equal ones, whose place on the disk a stranger chose.
    """
    own = {name: file for name, file in output.items() if file.original is None}
    entry = cache_area("transforms") / output_digest(own)
    with area_lock("transforms"):
        intact = _holds_exactly(entry, own)
        if not intact:
            trees.remove_tree(entry / "outputs")
            trees.remove_tree(entry / "files")
        if trusted or not intact:
            _move_into(entry, own, folder)
        _write_listing(entry / "outputs" / key, output)
        _drop_oldest_listings(entry)
        _link(entry, output, folder, reference)
        keep_bytes("transforms", IDLE_BYTES)
    forget_oldest()


def restore(key: str, folder: Path, reference: Path) -> Output | None:
    """Fill `folder` with links to a cached output, if each of its files is still intact."""
    with area_lock("transforms"):
        for listing in cache_area("transforms").glob(f"*/outputs/{key}"):
            with suppress(OSError, ValueError, msgspec.ValidationError):
                entry = listing.parents[1]
                output = _read_listing(listing)
                if _is_intact(entry, output, reference):
                    os.utime(listing)
                    _link(entry, output, folder, reference)
                    return output
    return None


def output_digest(output: Mapping[str, StoredFile]) -> str:
    return trees.digest_of({name: file.identity for name, file in output.items()})


def weight_mounts(folder: Path) -> list[Path]:
    """List a folder of weights and what its links lead to: all that its worker may read."""
    area = cache_area("transforms")
    places = set()
    for path in folder.rglob("*"):
        if not path.is_symlink():
            continue
        target = path.resolve()
        if target.is_relative_to(area):
            entry_name = target.relative_to(area).parts[0]
            places.add(area / entry_name / "files")
        else:
            places.add(target)
    return [folder, *sorted(places)]


def _move_into(entry: Path, own: Output, folder: Path) -> None:
    (entry / "files").mkdir(parents=True, exist_ok=True)
    for name, file in own.items():
        source = folder / name
        source.parent.chmod(0o700)
        source.chmod(0o755 if file.executable else 0o644)  # never set-user-id
        move_known(source, entry / "files" / name, file.sha256)


def _write_listing(path: Path, output: Output) -> None:
    listing = {name: msgspec.structs.asdict(file) for name, file in output.items()}
    # msgspec's own JSON refuses a name that is not UTF-8.
    write_atomically(path, json.dumps(listing).encode())


def _read_listing(path: Path) -> Output:
    listing = json.loads(path.read_bytes())
    return {name: msgspec.convert(file, StoredFile) for name, file in listing.items()}


def _drop_oldest_listings(entry: Path) -> None:
    oldest_first = sorted((entry / "outputs").iterdir(), key=last_used)
    for listing in oldest_first[:-_OUTPUTS_PER_ENTRY]:
        trees.discard(listing)


def _is_intact(entry: Path, output: Output, reference: Path) -> bool:
    return all(
        _matches(_link_target(entry, reference, name, file), file) for name, file in output.items()
    )


def _matches(path: Path, file: StoredFile) -> bool:
    return known_sha256(path) == file.sha256 and (_is_executable(path) or not file.executable)


def _is_executable(path: Path) -> bool:
    return bool(path.stat().st_mode & stat.S_IXUSR)


def _holds_exactly(entry: Path, own: Output) -> bool:
    with suppress(OSError, trees.TreeError):
        names = trees.list_files(entry / "files", math.inf)
        if names == sorted(own):
            return all(_matches(entry / "files" / name, own[name]) for name in names)
    return False


def _link_target(entry: Path, reference: Path, name: str, file: StoredFile) -> Path:
    if file.original:
        return (reference / file.original).resolve()
    return entry / "files" / name


def _link(entry: Path, output: Output, folder: Path, reference: Path) -> None:
    """Replace `folder` with links to an output's files, and keep the entry while it exists."""
    trees.remove_tree(folder)
    folder.mkdir()
    for name, file in output.items():
        link = folder / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(_link_target(entry, reference, name, file))
    add_user(entry, folder)
