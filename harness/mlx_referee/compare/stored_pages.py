"""Reads a report's stored pages, whichever release worded them, and holds them to compare.json."""

import re
from pathlib import Path

from mlx_referee.compare.report import PLOT, page_texts
from mlx_referee.compare.seals import has_seal, sealed_digest
from mlx_referee.formats.comparison import Comparison
from mlx_referee.formats.documents import document_digest
from mlx_referee.storage.files import read_file_up_to

_VERDICT = re.compile(r"\b(Passed|Failed|Incomplete): ")


def read_page(path: Path) -> str:
    """Read a page with the line ends that it was written with, which git may have changed."""
    content = read_file_up_to(path, Comparison.MAX_BYTES) if path.is_file() else b""
    return content.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")


def page_fault(name: str, text: str, comparison: Comparison) -> str | None:
    """Say why a page is not one that a referee wrote of this comparison."""
    verdict = None if name == PLOT else _VERDICT.search(text)
    if verdict and verdict[1].lower() != comparison.status:
        return f"It says {verdict[1]}, but the status is {comparison.status}."
    if has_seal(text):
        digest = sealed_digest(text)
        if digest is None:
            return "It has been edited."
        return None if digest == document_digest(comparison) else "It is of another comparison."
    if text == page_texts(comparison).get(name):  # as releases wrote it before there were seals
        return None
    return "It has been edited, or is not a report of this comparison."
