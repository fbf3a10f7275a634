"""A board's files, in a folder or on a branch. Either takes changes one after another."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

import tenacity

from mlx_referee.errors import UsageError
from mlx_referee.formats.board import DOCUMENTS, Event
from mlx_referee.formats.documents import read_document, write_document
from mlx_referee.isolation.git import GitError, Repository, run_git
from mlx_referee.storage.cache import holding, temporary_folder
from mlx_referee.storage.files import write_atomically

MARKER = ".referee-board"
TOP_PAGE = "index.html"
MAX_EVENTS = 100_000
_KINDS = {kind.SCHEMA.removeprefix("board-"): kind for kind in DOCUMENTS}
_EVENT_FILE = re.compile(rf"(?P<number>[0-9]{{6}})-(?P<kind>{'|'.join(_KINDS)})\.json")
T = TypeVar("T")
MAX_PUSHES = 30
# A developer's own settings must not sign, rewrite or veto the board's commits.
_SETTINGS = {
    "commit.gpgSign": "false",
    "core.autocrlf": "false",
    "core.hooksPath": os.devnull,
    "core.symlinks": "false",
    "gc.auto": "0",
    "maintenance.auto": "false",
    "user.email": "mlx-referee@invalid",
    "user.name": "mlx-referee",
}


def claim(root: Path, place: str) -> None:
    """Mark a folder as a board's. Refuse one with other files, since a board removes pages."""
    root.mkdir(parents=True, exist_ok=True)
    names = {path.name for path in root.iterdir()} - {".git", ".DS_Store"}
    if names and MARKER not in names:
        raise UsageError(f"{place}: holds other files. Name a new or empty one.")
    (root / MARKER).touch()
    (root / ".nojekyll").touch()  # or Pages would read a stranger's {{ }} as a template
    for name in names:
        if _folder_name(name) != name and (root / name).is_dir():  # the first release left it so
            (root / name).rename(root / _folder_name(name))


def _folder_name(challenge: str) -> str:
    """Keep a challenge's folder out of the top page's way. No name starts with an underscore."""
    return f"_{challenge}" if challenge.lower() == TOP_PAGE else challenge


class _EventFile(NamedTuple):
    path: Path
    number: int
    kind: str


@dataclass(frozen=True)
class BoardFolder:
    """One challenge's part of a board, since a repository has only one Pages site."""

    root: Path
    challenge: str

    @property
    def site(self) -> Path:
        return self.root / _folder_name(self.challenge)

    def read(self) -> list[Event]:
        return [read_document(_KINDS[file.kind], file.path) for file in self._event_files()]

    def append(self, event: Event) -> None:
        number = max((file.number for file in self._event_files()), default=0) + 1
        if number > MAX_EVENTS:
            raise UsageError(f"The log is full, at {MAX_EVENTS:,} events. Start another board.")
        kind = event.SCHEMA.removeprefix("board-")
        write_document(self._log / f"{number:06}-{kind}.json", event)

    def write_site(self, files: Iterable[tuple[str, str]]) -> None:
        """Write the pages that changed, and remove those that are no longer made."""
        stale = set(self.site.rglob("*.html"))
        for name, text in files:
            write_if_changed(self.site / name, text)
            stale.discard(self.site / name)
        for path in stale:
            path.unlink()

    def challenges(self) -> list[str]:
        """List the folder of each challenge on this board."""
        return sorted(path.parent.name for path in self.root.glob("*/index.html"))

    @property
    def _log(self) -> Path:
        return self.site / "log"

    def _event_files(self) -> list[_EventFile]:
        names = sorted(path.name for path in self._log.glob("*.json"))
        if len(names) > MAX_EVENTS:
            raise UsageError(f"{self._log}: has over {MAX_EVENTS:,} files. Start another board.")
        return [
            _EventFile(self._log / name, int(match["number"]), match["kind"])
            for name in names
            if (match := _EVENT_FILE.fullmatch(name))
        ]


def write_if_changed(path: Path, text: str) -> None:
    content = text.encode()
    if path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content:
        return
    write_atomically(path, content)


class Backend(Protocol):
    def read(self, look: Callable[[Path], T]) -> T:
        """Call `look` on the board's root, which may not exist."""

    def change(self, edit: Callable[[Path], T], subject: str) -> T:
        """Call `edit` on the board's root, again if another change lands first."""


@dataclass(frozen=True)
class LocalFolder:
    """A board in a folder of this machine."""

    path: Path

    def read(self, look: Callable[[Path], T]) -> T:
        return look(self.path)

    def change(self, edit: Callable[[Path], T], subject: str) -> T:
        try:
            claim(self.path, f"--data {self.path}")
        except (FileExistsError, NotADirectoryError, PermissionError) as error:
            raise UsageError(
                f"--data {self.path}: {error.strerror}. Name a writable folder."
            ) from None
        with holding(self.path / MARKER):
            return edit(self.path)


class _PushOvertakenError(Exception):
    """Another change reached the branch first."""


@dataclass(frozen=True)
class Branch:
    """A branch of the challenge's origin, worked on in a clone of its own."""

    url: str
    name: str

    @classmethod
    def of(cls, source: Path, name: str) -> "Branch":
        repository = Repository.holding(source)
        url = repository.ask("remote", "get-url", "origin") if repository else None
        if repository is None or url is None:
            raise UsageError(f"--branch: {source} is in no repository with an origin. Use --data.")
        if repository.ask("check-ref-format", f"refs/heads/{name}") is None:
            raise UsageError(f"--branch {name!a}: git does not allow that name. Choose another.")
        if ":" not in url:  # a path, which git takes from the repository's root
            url = str(repository.root / url)
        return cls(url, name)

    def read(self, look: Callable[[Path], T]) -> T:
        with temporary_folder() as clone:
            self._check_out(clone)
            return look(clone)

    def change(self, edit: Callable[[Path], T], subject: str) -> T:
        """Edit, commit and push, never by force: the loser of a race starts again at the tip."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_PushOvertakenError),
            stop=tenacity.stop_after_attempt(MAX_PUSHES),
            wait=tenacity.wait_random_exponential(multiplier=0.2, max=10),
        )
        try:
            return retrying(lambda: self._change_at_tip(edit, subject))
        except tenacity.RetryError:
            raise GitError(
                f"Other changes reached {self.name} first, {MAX_PUSHES} times. Try again."
            ) from None

    def _change_at_tip(self, edit: Callable[[Path], T], subject: str) -> T:
        with temporary_folder() as clone:
            base = self._check_out(clone)
            claim(clone, f"--branch {self.name}")
            result = edit(clone)
            self._commit_and_push(clone, base, subject)
            return result

    @property
    def _ref(self) -> str:
        return f"refs/heads/{self.name}"

    def _tip(self, clone: Path) -> str | None:
        for line in _git(clone, ["ls-remote", "--", self.url, self._ref]).splitlines():
            commit, ref = line.split()[:2]
            if ref == self._ref:
                return commit
        return None

    def _check_out(self, clone: Path) -> str | None:
        """Fill an empty folder with the branch's tip, and return that commit if there is one."""
        _git(clone, ["init", "--quiet"])
        if self._tip(clone) is None:
            return None
        _git(clone, ["fetch", "--quiet", "--depth=1", "--no-tags", "--", self.url, self._ref])
        _git(clone, ["checkout", "--quiet", "--detach", "FETCH_HEAD"])
        return _git(clone, ["rev-parse", "HEAD"])

    def _commit_and_push(self, clone: Path, base: str | None, subject: str) -> None:
        _git(clone, ["add", "--all", "--force"])
        if not _git(clone, ["status", "--porcelain"]):
            return
        _git(clone, ["commit", "--quiet", f"--message={subject}"])
        try:
            _git(clone, ["push", "--quiet", "--", self.url, f"HEAD:{self._ref}"])
        except GitError:
            tip = self._tip(clone)
            if tip == base:  # nothing else has landed, so the push was refused
                raise
            if tip == _git(clone, ["rev-parse", "HEAD"]):  # it landed, and the reply was lost
                return
            raise _PushOvertakenError from None


def _git(clone: Path, arguments: list[str]) -> str:
    try:
        return run_git(clone, *arguments, settings=_SETTINGS.items())
    except GitError as error:
        raise GitError(
            f"{error}\nCheck that origin can be reached, that the token has contents: write, and"
            " that no rule protects the branch from it."
        ) from None
