"""The run folder: a private half that is always wiped, and a public half that may be uploaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from mlx_referee.errors import UsageError
from mlx_referee.formats.documents import write_document
from mlx_referee.formats.public import file_name, read_records
from mlx_referee.formats.records import Records
from mlx_referee.formats.types import Document, Side
from mlx_referee.storage.cache import temporary_folder
from mlx_referee.storage.trees import remove_tree
from mlx_referee.tracks.track import Contender

_MARKER = ".referee-run"
_CODE: dict[Side, str] = {"baseline": "baseline", "candidate": "submission"}


@dataclass(frozen=True)
class RunFolder:
    root: Path

    @property
    def public(self) -> Path:
        return self.root / "public"

    @property
    def private(self) -> Path:
        return self.root / "private"

    @property
    def reference(self) -> Path:
        return self.private / "reference"

    @property
    def packages(self) -> Path:
        return self.private / "packages"

    @property
    def public_golden(self) -> Path:
        return self.private / "public-golden.json"

    @property
    def is_run(self) -> bool:
        return (self.root / _MARKER).exists()

    @property
    def started(self) -> bool:
        return self.is_run and (self.public / "setup.json").exists()

    def contender(self, side: Side) -> Contender:
        return Contender(side, self.private / _CODE[side], self.private / f"{side}-weights")

    def reset(self) -> None:
        self.wipe()
        remove_tree(self.public)
        self.public.mkdir()
        self.private.mkdir(mode=0o700)

    def wipe(self) -> None:
        remove_tree(self.private)

    def write(self, document: Document) -> None:
        write_document(self.public / file_name(document), document)

    def records(self) -> Records:
        return read_records(self.public)


@contextmanager
def open_run_folder(work: Path | None) -> Iterator[RunFolder]:
    """The user's folder, held against other commands, or else a temporary one."""
    if work is None:
        with temporary_folder() as temporary, open_run_folder(temporary) as folder:
            yield folder
        return
    folder = RunFolder(work.resolve())
    try:
        folder.root.mkdir(parents=True, exist_ok=True)
        if not folder.is_run and any(folder.root.iterdir()):
            raise UsageError(f"--work {work}: holds other files. Name a new or empty folder.")
        (folder.root / _MARKER).touch()
        lock = FileLock(folder.root / f"{_MARKER}.lock").acquire(timeout=0)
    except Timeout:
        raise UsageError(f"--work {work}: another command is using it. Wait for that.") from None
    except OSError as error:
        raise UsageError(f"--work {work}: {error.strerror}. Name a writable folder.") from None
    with lock:
        yield folder
