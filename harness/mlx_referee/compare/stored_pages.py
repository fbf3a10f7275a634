"""Reads a report's stored pages, whichever release worded them, and holds them to compare.json."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mlx_referee.compare.report import MARKDOWN, PAGE, PLOT
from mlx_referee.compare.seals import has_seal, sealed_digest
from mlx_referee.compare.sweep import sweeps
from mlx_referee.compare.unsealed.pages import (
    UNSEALED_RULE_VERSION,
    unsealed_markdown,
    unsealed_page,
)
from mlx_referee.compare.unsealed.plots import is_plot_of, split_page
from mlx_referee.formats.comparison import Comparison
from mlx_referee.formats.documents import document_digest
from mlx_referee.storage.files import read_file_up_to

_VERDICT = re.compile(r"\b(Passed|Failed|Incomplete): ")
_UNKNOWN = "It has been edited, or is not a report of this comparison."


@dataclass(frozen=True, kw_only=True)
class PageCheck:
    fault: str | None = None
    """Why the page is not one that a referee wrote of this comparison."""
    caveat: str = ""
    """What could not be checked, of a page with no fault."""


def read_page(path: Path) -> str:
    """Read a page with the line ends that it was written with, which git may have changed."""
    if not path.is_file():
        return ""
    content = read_file_up_to(path, Comparison.MAX_BYTES)
    return content.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")


def check_page(name: str, pages: Mapping[str, str], comparison: Comparison) -> PageCheck:
    """Check one of a folder's `pages`, which holds the text of each by its name."""
    text = pages[name]
    verdict = _VERDICT.search(text) if name in (MARKDOWN, PAGE) else None
    if verdict and verdict[1].lower() != comparison.status:
        return PageCheck(fault=f"It says {verdict[1]}, but the status is {comparison.status}.")
    if has_seal(text):
        return _check_seal(text, comparison)
    if comparison.rule_version == UNSEALED_RULE_VERSION:
        return _check_unsealed(name, pages, comparison)
    return PageCheck(fault=_UNKNOWN)


def _check_unsealed(name: str, pages: Mapping[str, str], comparison: Comparison) -> PageCheck:
    text = pages[name]
    if name == MARKDOWN and text == unsealed_markdown(comparison):
        return PageCheck()
    page_parts = split_page(pages.get(PAGE, ""))
    if name == PAGE and page_parts.without_plot == unsealed_page(comparison):
        if not (page_parts.plot or sweeps(comparison)):
            return PageCheck()
        return _check_plot(page_parts.plot, comparison, copy=pages.get(PLOT, ""), copy_name=PLOT)
    if name == PLOT:
        return _check_plot(text, comparison, copy=page_parts.plot, copy_name=PAGE)
    return PageCheck(fault=_UNKNOWN)


def _check_seal(text: str, comparison: Comparison) -> PageCheck:
    digest = sealed_digest(text)
    if digest is None:
        return PageCheck(fault="It has been edited.")
    if digest != document_digest(comparison):
        return PageCheck(fault="It is of another comparison.")
    return PageCheck()


def _check_plot(plot: str, comparison: Comparison, *, copy: str, copy_name: str) -> PageCheck:
    """Check an unsealed plot by its words, and against its copy in the report's other file."""
    if not is_plot_of(plot, comparison):
        return PageCheck(fault=_UNKNOWN)
    unchecked = "It has no seal, so its plot's points and y axes were not checked"
    if not is_plot_of(copy, comparison):
        return PageCheck(caveat=f"{unchecked}.")
    if plot != copy:
        return PageCheck(fault=f"Its plot differs from that in {copy_name}, so one was edited.")
    return PageCheck(caveat=f"{unchecked}, except that {copy_name} has the same.")
