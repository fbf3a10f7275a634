"""Checks a stored comparison, by working its table and verdict out again from its records."""

import os
from pathlib import Path

from mlx_referee.compare.conclusion import conclude, record_faults
from mlx_referee.compare.report import PAGES, PLOT, sweep_plot
from mlx_referee.compare.seals import has_seal
from mlx_referee.compare.stored_pages import page_fault, read_page
from mlx_referee.errors import DocumentError
from mlx_referee.formats.comparison import FILE_NAME, Comparison
from mlx_referee.formats.differences import differences
from mlx_referee.formats.documents import to_document
from mlx_referee.formats.parsing import parse_json
from mlx_referee.formats.public import SCORE_FILE
from mlx_referee.publish.findings import Finding, findings_of

_RULES = (
    "It follows its schema",
    "Its records are whole",
    "Its table and its verdict follow from its records",
)


def comparison_at(path: Path) -> Path | None:
    """Return the compare.json that `path` names or holds. A run's public folder has none."""
    if path.is_file() and path.suffix.lower() == ".json" and path.name.startswith("compare"):
        return path
    held = path / FILE_NAME
    return held if held.is_file() and not (path / SCORE_FILE).exists() else None


def validate_comparison(content: bytes) -> tuple[list[Finding], Comparison | None]:
    """Return what was checked, and the comparison if it is sound."""
    try:
        if len(content) > Comparison.MAX_BYTES:
            raise DocumentError(FILE_NAME, f"It is over {Comparison.MAX_BYTES:,} bytes.")
        data = parse_json(content.decode("utf-8-sig"), FILE_NAME)
        comparison = to_document(Comparison, data, FILE_NAME, quote=False)
    except UnicodeDecodeError:
        return _findings(0, ["It is not UTF-8."]), None
    except DocumentError as error:
        return _findings(0, list(error.faults)), None
    if faults := list(record_faults(comparison.models)):
        return _findings(1, faults), None
    wrong = [f"{key}: does not." for key in differences(comparison, conclude(comparison))]
    return _findings(2, wrong[:20]), None if wrong else comparison


def validate_pages(folder: Path, comparison: Comparison) -> list[Finding]:
    """Hold each page of a report to its sound compare.json."""
    findings = []
    for name in PAGES:
        if not os.path.lexists(folder / name):
            continue
        text = read_page(folder / name)
        if name == PLOT and not (sweep_plot(comparison) or has_seal(text)):
            continue  # it is no part of this report, and does not claim to be
        fault = page_fault(name, text, comparison)
        findings += findings_of(name, f"It says what {FILE_NAME} says", [fault] if fault else [])
    return findings


def _findings(reached: int, faults: list[str]) -> list[Finding]:
    return [
        *(Finding(FILE_NAME, rule, "passed") for rule in _RULES[:reached]),
        *findings_of(FILE_NAME, _RULES[reached], faults),
        *(Finding(FILE_NAME, rule, "skipped") for rule in _RULES[reached + 1 :]),
    ]
