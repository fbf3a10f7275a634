"""What a validation checked, and its log."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from mlx_referee.formats.types import Outcome


@dataclass(frozen=True)
class Finding:
    """No field ever quotes the artifact's content, which may be the very secret that leaked."""

    subject: str
    rule: str
    outcome: Outcome
    note: str = ""


_UNCHALLENGED = "Valid, but without --challenge this proves only self-consistency."


def findings_of(subject: str, rule: str, faults: Iterable[str]) -> list[Finding]:
    """Return a failure for each fault, or one pass if there is none."""
    failures = [Finding(subject, rule, "failed", fault) for fault in faults]
    return failures or [Finding(subject, rule, "passed")]


def validation_log(findings: Sequence[Finding], trusted: bool, valid: str = _UNCHALLENGED) -> str:
    """List each file, each rule and its result, then what all of it proves.

    `trusted` says that they were held to a trusted challenge. If not, a pass ends with `valid`.
    """
    subject_width = max(len(finding.subject) for finding in findings)
    lines = [_log_line(finding, subject_width) for finding in findings]
    fault_count = sum(finding.outcome == "failed" for finding in findings)
    if fault_count:
        noun = "fault" if fault_count == 1 else "faults"
        lines.append(f"Refused, with {fault_count} {noun}.")
    elif trusted:
        lines.append("Valid: it is consistent, and it follows the trusted challenge.")
    else:
        lines.append(valid)
    return "\n".join(lines)


def _log_line(finding: Finding, subject_width: int) -> str:
    outcome = "FAILED" if finding.outcome == "failed" else finding.outcome
    line = f"{outcome:7}  {finding.subject:{subject_width}}  {finding.rule}"
    return f"{line}. {finding.note}" if finding.note else line
