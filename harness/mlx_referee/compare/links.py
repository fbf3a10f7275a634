"""Follows the symbolic links in a path one at a time, in the order that the system does."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

LinkReader = Callable[[Path], Path | None]
_MAX_STEPS = 200


def link_text(path: Path) -> Path | None:
    """Return the path that a link holds, or None if this is no link."""
    with suppress(OSError):
        return path.readlink()
    return None


def spellings(path: Path, read_link: LinkReader = link_text) -> Iterator[Path]:
    """Yield an absolute path, and then the same after each link or `..` has been followed."""
    for _ in range(_MAX_STEPS):
        yield path
        followed = _after_one_step(path, read_link)
        if followed is None:
            return
        path = followed


def destination_of(path: Path, read_link: LinkReader = link_text) -> Path | None:
    """Return where an absolute path leads, or None if its links go in a circle."""
    last = list(spellings(path, read_link))[-1]
    return None if _after_one_step(last, read_link) else last


def _after_one_step(path: Path, read_link: LinkReader) -> Path | None:
    """Follow the first link or `..` in a path. Return None if it has neither."""
    for start in [*reversed(path.parents), path]:
        if start.name == "..":
            return start.parent.parent / path.relative_to(start)
        if text := read_link(start):
            return start.parent / text / path.relative_to(start)
    return None
