"""Puts a report in a folder. It replaces only what is provably an earlier report."""

import os
import tempfile
import time
from collections.abc import Collection
from pathlib import Path

from mlx_referee.compare.report import MARKDOWN, PAGE, PAGES, PLOT, QUALITY_PLOT, report_files
from mlx_referee.compare.seals import sealed_digest
from mlx_referee.compare.stored_pages import check_page, read_page
from mlx_referee.compare.validate import validate_comparison
from mlx_referee.errors import UsageError
from mlx_referee.formats.comparison import FILE_NAME, Comparison
from mlx_referee.interrupts import uninterrupted
from mlx_referee.storage.cache import area_lock, cache_area, keep_newest
from mlx_referee.storage.files import check_writable_file, read_file_up_to, write_atomically

KEPT_REPORTS = 50


def prepare_folder(folder: Path, with_plot: bool, with_grades: bool = False) -> None:
    """Before the work, remove an earlier report, and check that a new one can be written.

    However this comparison then ends, no earlier verdict can be taken for its own.
    """
    remove_earlier_report(folder)
    if os.access(folder, os.W_OK):
        plots = [PLOT] * with_plot + [QUALITY_PLOT] * with_grades
        _refuse_others(folder, [FILE_NAME, MARKDOWN, PAGE, *plots])
    check_writable_file(folder / FILE_NAME, "--out")


def remove_earlier_report(folder: Path) -> None:
    if os.access(folder, os.W_OK):
        with uninterrupted():
            for name in _earlier_report(folder):
                (folder / name).unlink(missing_ok=True)


def write_report(comparison: Comparison, folder: Path) -> None:
    files = report_files(comparison)
    with uninterrupted():
        remove_earlier_report(folder)  # something may have been put there during the work
        _refuse_others(folder, files)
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


def _refuse_others(folder: Path, needed: Collection[str]) -> None:
    if others := [name for name in needed if os.path.lexists(folder / name)]:
        raise UsageError(
            f"--out {folder}: its {' and '.join(others)} would be replaced, but only an earlier"
            " report that nobody has edited may be. Move what is there, or name another folder."
        )


def _earlier_report(folder: Path) -> list[str]:
    """Name its files. compare.json has no seal, so it counts only if a page was made from it."""
    pages = {name: read_page(folder / name) for name in PAGES if _is_plain_file(folder / name)}
    made_from_json = []
    if comparison := _sound_comparison(folder / FILE_NAME):
        made_from_json = [name for name in pages if not check_page(name, pages, comparison).fault]
    unedited = [name for name in pages if name in made_from_json or sealed_digest(pages[name])]
    # An unsealed plot shows too little of compare.json to vouch for it.
    if MARKDOWN in made_from_json or PAGE in made_from_json:
        return [FILE_NAME, *unedited]
    return unedited


def _sound_comparison(path: Path) -> Comparison | None:
    if not _is_plain_file(path):
        return None
    content = read_file_up_to(path, Comparison.MAX_BYTES + 1)
    return validate_comparison(content).comparison


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink() and os.access(path, os.R_OK)
