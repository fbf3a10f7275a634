"""The public folder: which files it may hold, and reading and copying them as a whole."""

import os
import re
from pathlib import Path
from typing import Any

from mlx_referee.errors import UsageError
from mlx_referee.formats.documents import read_document
from mlx_referee.formats.records import JOB_RECORDS, MergeRecord, Records, SessionRecord
from mlx_referee.formats.review import Review
from mlx_referee.formats.score import Score
from mlx_referee.formats.types import Commit, Document, Name, Part, Sha256
from mlx_referee.interrupts import uninterrupted
from mlx_referee.storage.files import PARTIAL_SUFFIX, write_atomically

SCORE_FILE = "score.json"
MANIFEST_FILE = "manifest.json"


class ListedFile(Part, frozen=True, kw_only=True):
    name: Name
    sha256: Sha256


class Manifest(Document, frozen=True, kw_only=True):
    """Binds a public folder's files to each other and to the commit."""

    SCHEMA = "manifest"

    commit: Commit | None
    files: tuple[ListedFile, ...]


_SINGLE: tuple[type[Document], ...] = (*JOB_RECORDS.values(), MergeRecord, Review, Score, Manifest)


def file_name(document: Document) -> str:
    if isinstance(document, SessionRecord):
        return f"session-{document.index:03}.json"
    return f"{document.SCHEMA}.json"


def kind_of(name: str) -> type[Document] | None:
    """Return the format of a file with this name, if a public folder may hold one."""
    if re.fullmatch(r"session-[0-9]{3}\.json", name):
        return SessionRecord
    return next((kind for kind in _SINGLE if name == f"{kind.SCHEMA}.json"), None)


def read_records(folder: Path) -> Records:
    kinds = {path: kind_of(path.name) for path in sorted(folder.iterdir())}
    return records_from([read_document(kind, path) for path, kind in kinds.items() if kind])


def records_from(documents: list[Document]) -> Records:
    by_kind: dict[type, Any] = {type(document): document for document in documents}
    jobs = {job: by_kind[kind] for job, kind in JOB_RECORDS.items() if kind in by_kind}
    sessions = tuple(document for document in documents if isinstance(document, SessionRecord))
    return Records(
        **jobs, sessions=sessions, merge=by_kind.get(MergeRecord), review=by_kind.get(Review)
    )


def check_destination(out: Path) -> None:
    """Refuse a folder that is unwritable, or holds more than an earlier run's files."""
    nearest = next(path for path in (out.absolute(), *out.absolute().parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.R_OK | os.W_OK)):
        raise UsageError(f"--out {out}: cannot be written. Name a writable folder.")
    if foreign := sorted(path.name for path in out.glob("*") if not _replaceable(path)):
        raise UsageError(f"--out {out}: holds {foreign[0]!a}. Name a new or empty folder.")


def export(public: Path, out: Path) -> None:
    """Copy a run to `out`. score.json goes first and returns last, so runs never mix."""
    if out.resolve() == public.resolve():
        return
    with uninterrupted():
        (out / SCORE_FILE).unlink(missing_ok=True)
        for path in filter(_replaceable, list(out.glob("*"))):
            path.unlink()
        for path in sorted(public.iterdir(), key=lambda path: path.name == SCORE_FILE):
            if kind_of(path.name):
                write_atomically(out / path.name, path.read_bytes())


def _replaceable(path: Path) -> bool:
    leftover = path.name.startswith(".") and path.name.endswith((PARTIAL_SUFFIX, ".DS_Store"))
    return not path.is_dir() and (leftover or kind_of(path.name) is not None)
