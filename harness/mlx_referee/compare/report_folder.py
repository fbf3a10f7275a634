"""Puts a report in a folder. It replaces only what is provably an earlier report."""

import os
import tempfile
import time
from collections.abc import Collection
from pathlib import Path

from mlx_referee.compare.report import MARKDOWN, PAGE, PAGES, report_files
from mlx_referee.compare.seals import sealed_digest
from mlx_referee.compare.stored_pages import page_fault, read_page
from mlx_referee.compare.validate import validate_comparison
from mlx_referee.errors import UsageError
from mlx_referee.formats.comparison import FILE_NAME, Comparison
from mlx_referee.interrupts import uninterrupted
from mlx_referee.storage.cache import area_lock, cache_area, keep_newest
from mlx_referee.storage.files import check_writable_file, read_file_up_to, write_atomically

KEPT_REPORTS = 50


def prepare_folder(folder: Path, with_plot: bool) -> None:
    """Before the work, remove an earlier report, and check that a new one can be written.

    However this comparison then ends, no earlier verdict can be taken for its own.
    """
    if os.access(folder, os.W_OK):
        _clear(folder, [FILE_NAME, *(PAGES if with_plot else (MARKDOWN, PAGE))])
    check_writable_file(folder / FILE_NAME, "--out")


def write_report(comparison: Comparison, folder: Path) -> None:
    files = report_files(comparison)
    with uninterrupted():
        _clear(folder, files)  # something may have been put there during the work
        for name, content in files.items():
            write_atomically(folder / name, content)


def write_report_in_cache(comparison: Comparison) -> Path:
    """Use a new folder there, since the current one is usually the user's work tree."""
    with area_lock("reports"):
        keep_newest("reports", KEPT_REPORTS - 1)
        prefix = time.strftime("%Y-%m-%d-%H%M-")
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=cache_area("reports")))
        write_report(comparison, folder)
    return folder


def _clear(folder: Path, needed: Collection[str]) -> None:
    """Remove an earlier report, or refuse if any other file has one of the `needed` names."""
    ours = _earlier_report(folder)
    if others := [name for name in needed if name not in ours and os.path.lexists(folder / name)]:
        raise UsageError(
            f"--out {folder}: its {' and '.join(others)} would be replaced, but only an earlier"
            " report that nobody has edited may be. Move what is there, or name another folder."
        )
    with uninterrupted():
        for name in ours:
            (folder / name).unlink(missing_ok=True)


def _earlier_report(folder: Path) -> list[str]:
    """Name its files, with compare.json last, since that vouches for a page with no seal."""
    earlier = None
    if _is_plain_file(folder / FILE_NAME):
        content = read_file_up_to(folder / FILE_NAME, Comparison.MAX_BYTES + 1)
        _, earlier = validate_comparison(content)
    ours = []
    for name in PAGES:
        text = read_page(folder / name) if _is_plain_file(folder / name) else ""
        if sealed_digest(text) or (earlier and page_fault(name, text, earlier) is None):
            ours.append(name)
    return [*ours, FILE_NAME] if earlier else ours


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink() and os.access(path, os.R_OK)
