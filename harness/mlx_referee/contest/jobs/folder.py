"""The run folder: a private half that is always wiped, and a public half that may be uploaded."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from filelock import FileLock, Timeout

from mlx_referee.contest.decide import decide
from mlx_referee.contest.disclosure import disclosed
from mlx_referee.contest.tracks import track_of
from mlx_referee.contest.validation.artifact import Scan
from mlx_referee.contest.validation.validate import private_material, stated_in
from mlx_referee.errors import Code, RunError, UsageError
from mlx_referee.formats.documents import encode, read_document, write_document
from mlx_referee.formats.private import (
    ANSWERS_FILE,
    BUNDLE_NAME,
    Answer,
    Answers,
    AnyBundle,
    stored_name,
)
from mlx_referee.formats.public import (
    MANIFEST_FILE,
    SCORE_FILE,
    ListedFile,
    Manifest,
    file_name,
    kind_of,
    read_records,
)
from mlx_referee.formats.records import Records, SetupRecord
from mlx_referee.formats.score import Score
from mlx_referee.formats.types import Document, Side
from mlx_referee.interrupts import uninterrupted
from mlx_referee.measure.engine import Engine
from mlx_referee.storage.cache import remove_private, temporary_folder
from mlx_referee.storage.trees import digest_of, file_sha256, remove_tree

_MARKER = ".referee-run"


class LeakError(RunError):
    """A record was kept out of the public folder by the leak scan."""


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
    def exact(self) -> Path:
        """A hidden run's records in full. The public half has only what may be disclosed."""
        return self.private / "records"

    @property
    def reference(self) -> Path:
        return self.private / "reference"

    @property
    def packages(self) -> Path:
        return self.private / "packages"

    @property
    def toolchains(self) -> Path:
        return self.private / "toolchains.json"

    @property
    def public_golden(self) -> Path:
        return self.private / "public-golden.json"

    @property
    def public_questions(self) -> Path:
        return self.private / "public-questions.json"

    @property
    def is_run(self) -> bool:
        return (self.root / _MARKER).exists()

    @property
    def started(self) -> bool:
        return self.is_run and (self.public / SCORE_FILE).exists()

    def engine(self, side: Side) -> Engine:
        name = self._secret_name(side)
        return Engine(side, code=self.private / name, weights=self.private / f"{name}-weights")

    @property
    def rival(self) -> Engine:
        name = self._secret_name("rival")
        code = self.private / name
        weights = self.private / f"{name}-weights"
        return Engine("baseline", code=code, weights=weights, is_rival=True)

    def _secret_name(self, role: str) -> str:
        """Name a side's code and weights by a secret of this run, since a worker sees its paths."""
        salt = (self.private / "salt").read_text()
        return digest_of([salt, role])[:16]

    def reset(self) -> None:
        self.wipe()
        self.clear_public()
        self.private.mkdir(mode=0o700)
        (self.private / "salt").write_text(secrets.token_hex(16))

    def clear_public(self) -> None:
        remove_tree(self.exact)
        remove_tree(self.public)
        self.public.mkdir()

    def wipe(self) -> None:
        remove_private(self.private)

    def write(self, *documents: Document) -> None:
        """Store the documents. None is published if any would show hidden data or a secret."""
        begins_hidden = any(isinstance(each, SetupRecord) and each.hidden for each in documents)
        hidden = begins_hidden or self.exact.exists()
        for document in documents:
            if document.PRIVATE:
                write_document(self.private / file_name(document), document, 0o600)
            elif hidden:
                write_document(self.exact / file_name(document), document, 0o600)
            else:
                write_document(self.public / file_name(document), document)
        if hidden:
            self._disclose()

    def _disclose(self) -> None:
        """Make the public half's records those that the run may show by now."""
        documents = disclosed(read_records(self.exact)).documents
        self._scan(documents)
        kept = {file_name(document) for document in documents} | {SCORE_FILE, MANIFEST_FILE}
        with uninterrupted():
            for document in documents:
                write_document(self.public / file_name(document), document)
            for path in list(self.public.glob("*.json")):
                if path.name not in kept:
                    path.unlink()

    @property
    def holds_a_bundle(self) -> bool:
        return any(BUNDLE_NAME.fullmatch(path.name) for path in self.private.glob("*.json"))

    def _scan(self, documents: Sequence[Document]) -> None:
        if not self.holds_a_bundle:
            return
        scan = _scan_for(self.private, stated_in(documents))
        for document in documents:
            if found := scan(encode(document)):
                raise LeakError(Code.ARTIFACT_REFUSED, f"{file_name(document)} holds {found[0]}.")

    def checkpoint(self, *documents: Document) -> None:
        """Write records and then the score, so that the folder is valid if the run is killed."""
        with uninterrupted():
            self.write(*documents)
            write_score(self.public)

    def records(self) -> Records:
        return read_records(self.public)

    def score(self) -> Score:
        return read_document(Score, self.public / SCORE_FILE)

    def bundle(self) -> AnyBundle | None:
        """Read the bundle that the setup job left here, if the run has one."""
        setup = self.records().setup
        if not setup.hidden:
            return None
        kind = track_of(setup.challenge).bundle_kind
        pin = setup.challenge.private.sha256 or ""
        bundle: AnyBundle = read_document(kind, self.private / stored_name(kind, pin))
        return bundle

    def answers(self) -> tuple[Answer, ...]:
        path = self.private / ANSWERS_FILE
        return read_document(Answers, path).answers if path.exists() else ()


@lru_cache(maxsize=1)
def _scan_for(private: Path, stated: str) -> Scan:
    """Index a run's bundle once. `stated` has its pin, so no other run gets this index."""
    _, scan = private_material(str(private), None, stated)
    return scan


def add_to_public(folder: Path, document: Document) -> None:
    """Add a record to a finished run's public folder, and decide the run again."""
    with uninterrupted():
        write_document(folder / file_name(document), document)
        write_score(folder)


def write_score(public: Path) -> None:
    """Decide the run from its records, and write score.json and the manifest."""
    records = read_records(public)
    write_document(public / SCORE_FILE, decide(records.setup.challenge, records))
    listed = [
        ListedFile(name=path.name, sha256=file_sha256(path))
        for path in sorted(public.iterdir())
        if kind_of(path.name) not in (None, Manifest)
    ]
    manifest = Manifest(commit=records.setup.commit, files=tuple(listed))
    write_document(public / MANIFEST_FILE, manifest)


@contextmanager
def open_run_folder(work: Path | None) -> Iterator[RunFolder]:
    """Open and lock the user's run folder, or else a temporary one."""
    if work is None:
        with temporary_folder() as temporary, open_run_folder(temporary) as folder:
            yield folder
        return
    folder = RunFolder(work.resolve())
    try:
        folder.root.mkdir(parents=True, exist_ok=True)
        if not folder.is_run and any(path.name != ".DS_Store" for path in folder.root.iterdir()):
            raise UsageError(f"--work {work}: holds other files. Name a new or empty folder.")
        (folder.root / _MARKER).touch()
        lock = FileLock(folder.root / f"{_MARKER}.lock").acquire(timeout=0)
    except Timeout:
        raise UsageError(f"--work {work}: another command is using it. Wait for that.") from None
    except OSError as error:
        raise UsageError(f"--work {work}: {error.strerror}. Name a writable folder.") from None
    with lock:
        yield folder
