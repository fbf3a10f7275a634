"""Checks a stored comparison, by working its table and verdict out again from its records."""

import os
from pathlib import Path
from typing import NamedTuple

from mlx_referee.compare.conclusion import conclude, record_faults
from mlx_referee.compare.quality.charts import quality_charts
from mlx_referee.compare.report import PAGES, PLOT, QUALITY_PLOT
from mlx_referee.compare.seals import has_seal
from mlx_referee.compare.stored_pages import check_page, read_page
from mlx_referee.compare.sweep import sweeps
from mlx_referee.errors import DocumentError
from mlx_referee.formats.comparison import FILE_NAME, Comparison
from mlx_referee.formats.differences import differences
from mlx_referee.formats.documents import to_document
from mlx_referee.formats.parsing import parse_json
from mlx_referee.formats.public import SCORE_FILE
from mlx_referee.publish.findings import Finding, findings_of

_SCHEMA_RULE = "It follows its schema"
_RECORDS_RULE = "Its records are whole"
_CONCLUSION_RULE = "Its table and its verdict follow from its records"
_RULES = (_SCHEMA_RULE, _RECORDS_RULE, _CONCLUSION_RULE)
_PAGE_RULE = f"It says what {FILE_NAME} says"
_MAX_DIFFERENCES = 20


class CheckedComparison(NamedTuple):
    findings: list[Finding]
    comparison: Comparison | None
    """None unless it is sound."""


def comparison_at(path: Path) -> Path | None:
    """Return the compare.json that `path` names or holds. A run's public folder has none."""
    if path.is_file() and path.suffix.lower() == ".json" and path.name.startswith("compare"):
        return path
    if (path / FILE_NAME).is_file() and not (path / SCORE_FILE).exists():
        return path / FILE_NAME
    return None


def validate_comparison(content: bytes) -> CheckedComparison:
    if len(content) > Comparison.MAX_BYTES:
        return _refused(_SCHEMA_RULE, [f"It is over {Comparison.MAX_BYTES:,} bytes."])
    try:
        data = parse_json(content.decode("utf-8-sig"), FILE_NAME)
        comparison = to_document(Comparison, data, FILE_NAME, quote=False)
    except UnicodeDecodeError:
        return _refused(_SCHEMA_RULE, ["It is not UTF-8."])
    except DocumentError as error:
        return _refused(_SCHEMA_RULE, list(error.faults))
    if faults := list(record_faults(comparison.models)):
        return _refused(_RECORDS_RULE, faults)
    if keys := list(differences(comparison, conclude(comparison))):
        return _refused(_CONCLUSION_RULE, [f"{key}: does not." for key in keys[:_MAX_DIFFERENCES]])
    return CheckedComparison([Finding(FILE_NAME, rule, "passed") for rule in _RULES], comparison)


def _refused(broken_rule: str, faults: list[str]) -> CheckedComparison:
    """The rules before the broken one have passed, and those after it are skipped."""
    index = _RULES.index(broken_rule)
    findings = [
        *(Finding(FILE_NAME, rule, "passed") for rule in _RULES[:index]),
        *findings_of(FILE_NAME, broken_rule, faults),
        *(Finding(FILE_NAME, rule, "skipped") for rule in _RULES[index + 1 :]),
    ]
    return CheckedComparison(findings, comparison=None)


def validate_pages(folder: Path, comparison: Comparison) -> list[Finding]:
    """Hold each page of a report to its sound compare.json."""
    pages = {name: read_page(folder / name) for name in PAGES if os.path.lexists(folder / name)}
    plots = {PLOT: sweeps(comparison), QUALITY_PLOT: quality_charts(comparison)}
    unused = [name for name, content in plots.items() if not content]
    findings = []
    for name, text in pages.items():
        if name in unused and not has_seal(text):
            continue  # it is no part of this report, and does not claim to be
        check = check_page(name, pages, comparison)
        if check.fault:
            findings.append(Finding(name, _PAGE_RULE, "failed", note=check.fault))
        else:
            findings.append(Finding(name, _PAGE_RULE, "passed", note=check.caveat))
    return findings
