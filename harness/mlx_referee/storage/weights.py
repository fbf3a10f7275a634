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


class StoredFile(msgspec.Struct, frozen=True):
    sha256: str
    size: int
    original: str | None
    """The name of the reference model's file that it equals, if any."""


Output = dict[str, StoredFile]


def describe_output(folder: Path, reference: Path, max_bytes: float) -> Output:
    """Check and hash what a transform wrote. Its worker must be dead, or it could change that."""
    if folder.is_symlink() or not folder.is_dir():
        raise trees.TreeError("the folder itself was replaced")
    originals = {link.name: link.resolve() for link in reference.iterdir()}
    linkable = {
        str(at): name for name, file in originals.items() for at in (file, reference / name)
    }
    sizes = {name: file.stat().st_size for name, file in originals.items()}
    output = {}
    for name in trees.list_files(folder, max_bytes, hard_links=False, link_targets=linkable):
        path = folder / name
        if path.is_symlink() and (linked := linkable.get(str(path.readlink()))):
            output[name] = StoredFile(known_sha256(originals[linked]), sizes[linked], linked)
            continue
        digest, size = trees.file_sha256(path), path.stat().st_size
        alike = (other for other in sorted(originals) if sizes[other] == size)
        equal = (other for other in alike if known_sha256(originals[other]) == digest)
        output[name] = StoredFile(digest, size, next(equal, None))
    return output


def store(key: str, output: Output, folder: Path, reference: Path, trusted: bool) -> None:
    """Move a transform's own files from `folder` into the cache, and leave links in their place.

    A `trusted` transform's files replace equal ones, whose place on the disk a stranger chose.
    """
    own = {name: file for name, file in output.items() if file.original is None}
    entry = cache_area("transforms") / output_digest(own)
    with area_lock("transforms"):
        if not (intact := _holds_exactly(entry, own)):
            trees.remove_tree(entry / "outputs")
            trees.remove_tree(entry / "files")
        if trusted or not intact:
            (entry / "files").mkdir(parents=True, exist_ok=True)
            for name, file in own.items():
                (folder / name).parent.chmod(0o700)
                (folder / name).chmod(0o644)
                move_known(folder / name, entry / "files" / name, file.sha256)
        listing = {name: msgspec.structs.asdict(file) for name, file in output.items()}
        # msgspec's own JSON refuses a name that is not UTF-8.
        write_atomically(entry / "outputs" / key, json.dumps(listing).encode())
        for old in sorted((entry / "outputs").iterdir(), key=last_used)[:-_OUTPUTS_PER_ENTRY]:
            old.unlink()
        _link(entry, output, folder, reference)
        keep_bytes("transforms", IDLE_BYTES)
    forget_oldest()


def restore(key: str, folder: Path, reference: Path) -> Output | None:
    """Fill `folder` with links to a cached output, if each of its files is still intact."""
    with area_lock("transforms"):
        for listing in cache_area("transforms").glob(f"*/outputs/{key}"):
            with suppress(OSError, ValueError, msgspec.ValidationError):
                entry = listing.parents[1]
                output = {
                    name: msgspec.convert(file, StoredFile)
                    for name, file in json.loads(listing.read_bytes()).items()
                }
                if all(
                    known_sha256(_place(entry, reference, name, file)) == file.sha256
                    for name, file in output.items()
                ):
                    os.utime(listing)
                    _link(entry, output, folder, reference)
                    return output
    return None


def output_digest(output: Mapping[str, StoredFile]) -> str:
    return trees.digest_of({name: file.sha256 for name, file in output.items()})


def weight_mounts(folder: Path) -> list[Path]:
    """List a folder of weights and what its links lead to: all that its worker may read."""
    area, places = cache_area("transforms"), set()
    for target in (path.resolve() for path in folder.rglob("*") if path.is_symlink()):
        cached = target.is_relative_to(area)
        places.add(area / target.relative_to(area).parts[0] / "files" if cached else target)
    return [folder, *sorted(places)]


def _holds_exactly(entry: Path, own: Output) -> bool:
    with suppress(OSError, trees.TreeError):
        names = trees.list_files(entry / "files", math.inf)
        found = {name: known_sha256(entry / "files" / name) for name in names}
        return found == {name: file.sha256 for name, file in own.items()}
    return False


def _place(entry: Path, reference: Path, name: str, file: StoredFile) -> Path:
    return (reference / file.original).resolve() if file.original else entry / "files" / name


def _link(entry: Path, output: Output, folder: Path, reference: Path) -> None:
    trees.remove_tree(folder)
    folder.mkdir()
    for name, file in output.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(_place(entry, reference, name, file))
    add_user(entry, folder)
