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
    failed = [Finding(subject, rule, "failed", fault) for fault in faults]
    return failed or [Finding(subject, rule, "passed")]


def validation_log(findings: Sequence[Finding], trusted: bool, valid: str = _UNCHALLENGED) -> str:
    """List each file, each rule and its result, then what all of it proves."""
    width = max(len(finding.subject) for finding in findings)
    lines = [
        f"{finding.outcome.upper() if finding.outcome == 'failed' else finding.outcome:7}"
        f"  {finding.subject:{width}}  {finding.rule}{finding.note and '. '}{finding.note}"
        for finding in findings
    ]
    if faults := sum(finding.outcome == "failed" for finding in findings):
        lines.append(f"Refused, with {faults} {'fault' if faults == 1 else 'faults'}.")
    elif trusted:
        lines.append("Valid: it is consistent, and it follows the trusted challenge.")
    else:
        lines.append(valid)
    return "\n".join(lines)
