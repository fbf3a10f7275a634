"""The checks' findings in words: for the headline, the table of checks and each fault. Pure."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mlx_referee.compare.checks.names import ARCHITECTURES, PLAIN_PASS, REPORTED
from mlx_referee.compare.conclusion import (
    failing_findings,
    findings_that_are,
    has_a_graded_difference,
    is_close_enough,
)
from mlx_referee.compare.servers.wording import server_remarks
from mlx_referee.formats.comparison import CheckFinding, CheckVerdict, Comparison, ModelRecord

_MOST_NAMES = 4
_HOW_TO_ACCEPT = "If this change is intended, add --accept-change."
_HOW_TO_ARBITRATE = "If it may be a fix, --reference lets a third engine say which side is right."


class TitledText(NamedTuple):
    title: str
    text: str
    """A stranger may have chosen it."""


class CheckRow(NamedTuple):
    check: str
    verdict: str
    ran_on: str
    covers: str
    fails: bool


def fault_sentence(comparison: Comparison) -> str:
    """Name the checks that fail the comparison, if any do."""
    if comparison.self_check:
        faults = _checks_that_are(comparison, "failed", "changed", "already broken")
        return f"the installed engine has a fault in {faults}." if faults else ""
    failing = [
        each
        for model in comparison.models
        for each in failing_findings(model, comparison.accept_change, comparison.max_kl)
        if not _is_meant(each, model)
    ]
    return f"HEAD is another model. It fails {_listed(failing)}." if failing else ""


def _is_meant(finding: CheckFinding, record: ModelRecord) -> bool:
    """Where the user gave HEAD other weights, the grade says all that the finding would."""
    return finding.graded and record.graded and record.grade is not None


def pass_clause(comparison: Comparison) -> str:
    if comparison.self_check:
        return "the installed engine agrees with itself and with our answers"
    models = comparison.models
    max_kl = comparison.max_kl
    if changed := _listed(
        each for model in models for each in failing_findings(model, False, max_kl)
    ):
        return f"HEAD has an accepted change in {changed}"
    if differing := [model for model in models if has_a_graded_difference(model)]:
        is_close = all(is_close_enough(model, max_kl) for model in differing)
        return "HEAD is close enough" if is_close else "HEAD has an accepted change"
    if fixed := _checks_that_are(comparison, "fixed"):
        return f"HEAD has fixed {fixed}, and is otherwise the same model"
    plain = {
        each.verdict
        for model in comparison.models
        for each in model.findings
        if each.check == PLAIN_PASS
    }
    return (
        "HEAD agrees with itself"
        if "new" in plain and "passed" not in plain
        else "HEAD is the same model"
    )


def remarks(comparison: Comparison) -> list[str]:
    """Return what else belongs in the headline."""
    if comparison.self_check:
        return server_remarks(comparison)
    sentences = []
    fixed = _checks_that_are(comparison, "fixed")
    if fixed and (comparison.status != "passed" or _checks_that_are(comparison, "changed")):
        sentences.append(f"HEAD has fixed {fixed}.")
    if broken := _checks_that_are(comparison, "already broken"):
        sentences.append(f"BASE is already broken in {broken}, and so is HEAD.")
    if new := _checks_that_are(comparison, "new"):
        sentences.append(f"Part of {new} is new, so BASE had no say in it.")
    if any(each.check == ARCHITECTURES for model in comparison.models for each in model.findings):
        sentences.append("Not every architecture that it touches was checked.")
    return sentences + server_remarks(comparison)


def check_rows(record: ModelRecord, comparison: Comparison) -> list[CheckRow]:
    rows = []
    for check, covers in REPORTED.items():
        ran = [
            each for each in record.findings if each.check == check and each.verdict != "skipped"
        ]
        if not ran:
            continue
        telling = [each for each in ran if each.verdict != "passed"] or ran
        verdicts = dict.fromkeys(_verdict_word(each, record, comparison) for each in telling)
        places = dict.fromkeys(place for each in ran for place in each.ran_on)
        fails = any(_fails(each, record, comparison) for each in ran)
        rows.append(CheckRow(check, ", ".join(verdicts), ", ".join(places), covers, fails))
    return rows


def not_covered(record: ModelRecord) -> list[TitledText]:
    """Give a line for each reason, with the checks that were skipped for it in whole or in part."""
    ran = {each.check for each in record.findings if each.verdict != "skipped"}
    checks_by_reason: dict[str, list[str]] = {}
    for finding in findings_that_are(record, "skipped"):
        name = f"part of {finding.check}" if finding.check in ran else finding.check
        checks_by_reason.setdefault(finding.note, []).append(name)
    return [
        TitledText("Skipped", f"{', '.join(checks)} ({reason})")
        for reason, checks in checks_by_reason.items()
    ]


def details(record: ModelRecord, comparison: Comparison) -> list[TitledText]:
    shown = findings_that_are(record, "failed", "changed", "already broken", "fixed")
    shown.sort(key=lambda finding: not _fails(finding, record, comparison))
    return [
        TitledText(
            f"{each.check}: {_verdict_word(each, record, comparison)}",
            _detail(each, record, comparison),
        )
        for each in shown
        if not _is_meant(each, record)
    ]


def _detail(finding: CheckFinding, record: ModelRecord, comparison: Comparison) -> str:
    lines = [finding.request]
    if comparison.self_check:
        lines.append(f"It {finding.head}")
    else:
        by_head = (
            "does the same" if finding.head == finding.base and not finding.note else finding.head
        )
        lines += [f"BASE {finding.base}", f"HEAD {by_head}"]
    lines += [finding.note, _figures(finding, comparison)]
    if (
        finding.verdict == "changed"
        and _fails(finding, record, comparison)
        and not comparison.self_check
    ):
        lines.append(_HOW_TO_ACCEPT)
        if finding.check == PLAIN_PASS and "--reference" not in finding.command:
            lines.append(_HOW_TO_ARBITRATE)
    lines.append(f"To repeat it: {finding.command}" if finding.command else "")
    return "\n".join(filter(None, lines))


def _figures(finding: CheckFinding, comparison: Comparison) -> str:
    if finding.error is None or finding.allowed_error is None:
        return ""
    limit = f"The limit is {finding.allowed_error:.3g}."
    if comparison.self_check:
        return f"Its error is {finding.error:.3g}. {limit}"
    of_base = "" if finding.base_error is None else f", and BASE's {finding.base_error:.3g}"
    return f"HEAD's error is {finding.error:.3g}{of_base}. {limit}"


def _fails(finding: CheckFinding, record: ModelRecord, comparison: Comparison) -> bool:
    if finding.graded and is_close_enough(record, comparison.max_kl):
        return False
    if finding.verdict == "changed":
        return not comparison.accept_change
    return finding.verdict == "failed" or (
        comparison.self_check and finding.verdict == "already broken"
    )


def _verdict_word(finding: CheckFinding, record: ModelRecord, comparison: Comparison) -> str:
    if _is_meant(finding, record):
        return "graded"
    if finding.graded and is_close_enough(record, comparison.max_kl):
        return "close enough"
    if _fails(finding, record, comparison):
        return "failed"
    return "change accepted" if finding.verdict == "changed" else finding.verdict


def _checks_that_are(comparison: Comparison, *verdicts: CheckVerdict) -> str:
    return _listed(
        each for model in comparison.models for each in findings_that_are(model, *verdicts)
    )


def _listed(findings: Iterable[CheckFinding]) -> str:
    """Use only names of our own, since a headline is not quoted."""
    found = {finding.check for finding in findings}
    names = [name for name in REPORTED if name in found]
    names += ["another check"] if found - REPORTED.keys() else []
    if len(names) > _MOST_NAMES:
        names[_MOST_NAMES - 1 :] = [f"{len(names) - _MOST_NAMES + 1} more checks"]
    return joined(names)


def joined(names: Sequence[str]) -> str:
    """Return "a, b and c"."""
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
