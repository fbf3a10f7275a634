"""`referee validate`, of a run or of a comparison."""

import re
from pathlib import Path
from typing import Annotated

from mlx_referee.cli.pages import check_page, write_page
from mlx_referee.contest.jobs.options import STORE_HELP
from mlx_referee.errors import Exit, UsageError
from mlx_referee.flags import flag, operand
from mlx_referee.storage.files import check_writable_file, read_file_up_to, write_atomically


def _full_commit(text: str) -> str:
    if not re.fullmatch("[0-9a-fA-F]{40}", text):
        raise ValueError("must be a full commit hash of 40 hexadecimal digits")
    return text.lower()


def validate(
    path: Annotated[Path, operand("PATH", "a run's public folder, or a compare.json")],
    /,
    *,
    challenge: Annotated[Path | None, flag("DIR", "hold it to this trusted challenge")] = None,
    commit: Annotated[
        str | None, flag("SHA", "the commit it must be of", parse=_full_commit)
    ] = None,
    private: Annotated[str | None, flag("PATH", f"scan for leaks from {STORE_HELP}")] = None,
    page: Annotated[Path | None, flag("FILE", "if it is valid, write its page as HTML")] = None,
) -> int:
    """Check a public folder, and print what was checked."""
    from mlx_referee.cli.results import result_lines
    from mlx_referee.compare.validate import comparison_at
    from mlx_referee.contest.validation.validate import validate
    from mlx_referee.publish.findings import validation_log

    if file := comparison_at(path):
        if challenge or private:
            raise UsageError("A comparison has no challenge. Leave out --challenge and --private.")
        return _validate_comparison(file, with_pages=path.is_dir(), commit=commit, page=page)
    if page:
        check_page(page, path)
    validation = validate(path, challenge, commit, private)
    print(validation_log(validation.findings, trusted=challenge is not None))
    if validation.score is not None:
        print(f"\n{result_lines(validation.score, path)}")
        if page:
            write_page(page, path)
    return Exit.FAILED if validation.faults else Exit.PASSED


def _validate_comparison(
    file: Path, *, with_pages: bool, commit: str | None, page: Path | None
) -> int:
    from mlx_referee.compare import report, wording
    from mlx_referee.compare.validate import validate_comparison, validate_pages
    from mlx_referee.formats.comparison import Comparison
    from mlx_referee.publish.findings import findings_of, validation_log

    if page:
        check_writable_file(page, "--page")
    content = read_file_up_to(file, Comparison.MAX_BYTES + 1)
    findings, comparison = validate_comparison(content)
    if comparison and commit:
        faults = [] if comparison.head.commit == commit else ["It is of another."]
        findings += findings_of(findings[0].subject, "HEAD is the commit that was named", faults)
        if faults:
            comparison = None
    if comparison and with_pages:
        page_findings = validate_pages(file.parent, comparison)
        findings += page_findings
        if any(finding.outcome == "failed" for finding in page_findings):
            comparison = None
    valid = "Valid: it is consistent. That does not show who measured it."
    print(validation_log(findings, trusted=False, valid=valid))
    if comparison is None:
        return Exit.FAILED
    print(f"\n{wording.headline(comparison)}")
    if page:
        write_atomically(page, report.report_files(comparison)[report.PAGE])
    return Exit.PASSED
