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
from mlx_referee.formats.totals import Totals
from mlx_referee.formats.types import Commit, Document, Name, Part, Sha256
from mlx_referee.interrupts import uninterrupted
from mlx_referee.storage.files import PARTIAL_SUFFIX, write_atomically

SCORE_FILE = "score.json"
MANIFEST_FILE = "manifest.json"
_PARTIAL = re.compile(rf"\.(?P<name>.+)\.[0-9a-f]{{8}}{re.escape(PARTIAL_SUFFIX)}")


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
    if isinstance(document, Totals):
        return f"totals-{document.shard:03}.json"
    return f"{document.SCHEMA}.json"


def kind_of(name: str) -> type[Document] | None:
    """Return the format of a file with this name, if a public folder may hold one."""
    if re.fullmatch(r"session-[0-9]{3}\.json", name):
        return SessionRecord
    if re.fullmatch(r"totals-[0-9]{3}\.json", name):
        return Totals
    return next((kind for kind in _SINGLE if name == f"{kind.SCHEMA}.json"), None)


def read_records(folder: Path) -> Records:
    documents = []
    for path in sorted(folder.iterdir()):
        if kind := kind_of(path.name):
            documents.append(read_document(kind, path))
    return records_from(documents)


def records_from(documents: list[Document]) -> Records:
    by_kind: dict[type, Any] = {type(document): document for document in documents}
    jobs = {job: by_kind[kind] for job, kind in JOB_RECORDS.items() if kind in by_kind}
    return Records(
        **jobs,
        sessions=tuple(each for each in documents if isinstance(each, SessionRecord)),
        totals=tuple(each for each in documents if isinstance(each, Totals)),
        merge=by_kind.get(MergeRecord),
        review=by_kind.get(Review),
    )


def check_destination(out: Path) -> None:
    """Refuse a folder that is unwritable, or holds more than an earlier run's files."""
    nearest = next(path for path in (out.absolute(), *out.absolute().parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.R_OK | os.W_OK)):
        raise UsageError(f"--out {out}: cannot be written. Name a writable folder.")
    for path in sorted(out.glob("*")):
        if path.name != ".DS_Store" and not _is_from_a_run(path):
            raise _occupied(path)


def export(public: Path, out: Path) -> None:
    """Copy a run to `out`. score.json is deleted first and written last, so runs never mix."""
    if out.resolve() == public.resolve():
        return
    new = [path for path in public.iterdir() if kind_of(path.name)]
    earlier = [path for path in out.glob("*") if _is_from_a_run(path)]
    for path in new:
        target = out / path.name
        if os.path.lexists(target) and target not in earlier:  # it came during the run
            raise _occupied(target)
    with uninterrupted():
        for path in sorted(earlier, key=lambda path: path.name != SCORE_FILE):
            path.unlink()
        for path in sorted(new, key=lambda path: path.name == SCORE_FILE):
            write_atomically(out / path.name, path.read_bytes())


def _is_from_a_run(path: Path) -> bool:
    """Say whether a run wrote this file. A name proves nothing, so it has to open."""
    if path.is_symlink() or not path.is_file():
        return False
    if unfinished := _PARTIAL.fullmatch(path.name):
        return kind_of(unfinished["name"]) is not None
    kind = kind_of(path.name)
    if kind is None:
        return False
    try:
        read_document(kind, path)
    except UsageError:
        return False
    return True


def _occupied(path: Path) -> UsageError:
    return UsageError(
        f"--out {path.parent}: holds {path.name!a}, which is not an earlier run's file. Name a new"
        " or empty folder, or move that."
    )
