"""The public folder: which files it may hold, and reading and copying them as a whole."""

import re
from pathlib import Path

from mlx_referee.errors import UsageError
from mlx_referee.formats.documents import read_document
from mlx_referee.formats.records import (
    BenchmarkRecord,
    Records,
    SessionRecord,
    SetupRecord,
    TransformRecord,
)
from mlx_referee.formats.score import Score
from mlx_referee.formats.types import Document
from mlx_referee.interrupts import uninterrupted
from mlx_referee.storage.atomic import PARTIAL_SUFFIX, write_atomically

SCORE_FILE = "score.json"
_SINGLE = (SetupRecord, TransformRecord, BenchmarkRecord, Score)


def file_name(document: Document) -> str:
    if isinstance(document, SessionRecord):
        return f"session-{document.index:03}.json"
    return f"{document.SCHEMA}.json"


def kind_of(name: str) -> type[Document] | None:
    """The allow-list: the format of a file with this name, if a public folder may hold one."""
    if re.fullmatch(r"session-[0-9]{3}\.json", name):
        return SessionRecord
    return next((kind for kind in _SINGLE if name == f"{kind.SCHEMA}.json"), None)


def read_records(folder: Path) -> Records:
    kinds = {path: kind_of(path.name) for path in sorted(folder.iterdir())}
    return records_from([read_document(kind, path) for path, kind in kinds.items() if kind])


def records_from(documents: list[Document]) -> Records:
    return Records(
        setup=next(d for d in documents if isinstance(d, SetupRecord)),
        transform=next((d for d in documents if isinstance(d, TransformRecord)), None),
        benchmark=next((d for d in documents if isinstance(d, BenchmarkRecord)), None),
        sessions=tuple(d for d in documents if isinstance(d, SessionRecord)),
    )


def check_destination(out: Path) -> None:
    """A run replaces an earlier run's files, and never anything else."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        foreign = sorted(path.name for path in out.iterdir() if not _replaceable(path))
    except OSError as error:
        raise UsageError(f"--out {out}: {error.strerror}. Name a writable folder.") from None
    if foreign:
        raise UsageError(f"--out {out}: holds {foreign[0]!a}. Name a new or empty folder.")


def export(public: Path, out: Path) -> None:
    """score.json goes first and comes back last, so it never stands beside another run's files."""
    if out.resolve() == public.resolve():
        return
    with uninterrupted():
        (out / SCORE_FILE).unlink(missing_ok=True)
        for path in filter(_replaceable, list(out.iterdir())):
            path.unlink()
        for path in sorted(public.iterdir(), key=lambda path: path.name == SCORE_FILE):
            if kind_of(path.name):
                write_atomically(out / path.name, path.read_bytes())


def _replaceable(path: Path) -> bool:
    leftover = path.name.startswith(".") and path.name.endswith((PARTIAL_SUFFIX, ".DS_Store"))
    return not path.is_dir() and (leftover or kind_of(path.name) is not None)
