"""A board on disk. It has a folder for each challenge, since a repository has one Pages site."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from mlx_referee.errors import UsageError
from mlx_referee.formats.board import DOCUMENTS, Event
from mlx_referee.formats.documents import read_document, write_document
from mlx_referee.storage.atomic import write_atomically

MARKER = ".referee-board"
MAX_EVENTS = 100_000
_KINDS = {kind.SCHEMA.removeprefix("board-"): kind for kind in DOCUMENTS}
_EVENT = re.compile(rf"([0-9]{{6}})-({'|'.join(_KINDS)})\.json")


def claim(root: Path, place: str) -> None:
    """A board replaces and removes pages, so it never moves in with other files."""
    root.mkdir(parents=True, exist_ok=True)
    names = {path.name for path in root.iterdir()} - {".git", ".DS_Store"}
    if names and MARKER not in names:
        raise UsageError(f"{place}: holds other files. Name a new or empty one.")
    (root / MARKER).touch()
    (root / ".nojekyll").touch()  # or Pages would read a stranger's {{ }} as a template


@dataclass(frozen=True)
class BoardFolder:
    root: Path
    challenge: str

    @property
    def site(self) -> Path:
        return self.root / self.challenge

    def read(self) -> list[Event]:
        return [read_document(_KINDS[name[2]], self._log / name[0]) for name in self._names()]

    def append(self, event: Event) -> None:
        number = max((int(name[1]) for name in self._names()), default=0) + 1
        if number > MAX_EVENTS:
            raise UsageError(f"The log is full, at {MAX_EVENTS:,} events. Start another board.")
        kind = event.SCHEMA.removeprefix("board-")
        write_document(self._log / f"{number:06}-{kind}.json", event)

    def write_site(self, files: Iterable[tuple[str, str]]) -> None:
        """Pages that are as they were stay untouched, and pages that are no longer made go."""
        stale = set(self.site.rglob("*.html"))
        for name, text in files:
            write_if_changed(self.site / name, text)
            stale.discard(self.site / name)
        for path in stale:
            path.unlink()

    def challenges(self) -> list[str]:
        return sorted(path.parent.name for path in self.root.glob("*/index.html"))

    @property
    def _log(self) -> Path:
        return self.site / "log"

    def _names(self) -> list[re.Match[str]]:
        names = sorted(path.name for path in self._log.glob("*.json"))
        if len(names) > MAX_EVENTS:
            raise UsageError(f"{self._log}: has over {MAX_EVENTS:,} files. Start another board.")
        return [found for name in names if (found := _EVENT.fullmatch(name))]


def write_if_changed(path: Path, text: str) -> None:
    content = text.encode()
    if not (
        path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content
    ):
        write_atomically(path, content)
