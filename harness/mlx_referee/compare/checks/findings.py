"""Turns judged cases into a report's findings: one for each check and verdict."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import product
from typing import get_args

from msgspec import structs

from mlx_referee.compare.checks.case import SideReading
from mlx_referee.compare.checks.checked_side import CheckedSides, CheckSubject
from mlx_referee.compare.checks.names import REPORTED
from mlx_referee.compare.checks.verdicts import Crash, JudgedCase, SideResult
from mlx_referee.compare.trouble import with_engine_paths
from mlx_referee.completions import Declined
from mlx_referee.formats.comparison import MAX_SUBJECTS, CheckFinding, CheckVerdict
from mlx_referee.formats.text import neutralise
from mlx_referee.formats.types import MAX_AMOUNT, as_label
from mlx_referee.stats import significant

_MOST_CHARACTERS = 1500
_MOST_REASONS = 6


def findings_from(
    judged: Sequence[JudgedCase], sides: CheckedSides, smallest: Callable[[JudgedCase], JudgedCase]
) -> list[CheckFinding]:
    groups: dict[tuple[str, CheckVerdict, bool], list[JudgedCase]] = defaultdict(list)
    for each in judged:
        groups[each.case.check, each.verdict, each.is_graded].append(each)
    findings = []
    for verdict in get_args(CheckVerdict):  # the gravest get the time for shrinking
        for check, is_graded in product(REPORTED, (False, True)):
            if group := groups.get((check, verdict, is_graded)):
                findings.append(_finding(group, sides, smallest))
    return sorted(findings, key=lambda finding: list(REPORTED).index(finding.check))


def skipped(check: str, reason: str) -> CheckFinding:
    return CheckFinding(check=check, verdict="skipped", cases=0, note=_cut(reason))


def _finding(
    group: Sequence[JudgedCase], sides: CheckedSides, smallest: Callable[[JudgedCase], JudgedCase]
) -> CheckFinding:
    first = group[0]
    finding = CheckFinding(
        check=first.case.check, verdict=first.verdict, cases=len(group), graded=first.is_graded
    )
    if first.verdict == "skipped":
        reasons = list(dict.fromkeys(map(_why_skipped, group)))
        return structs.replace(finding, note=_cut("; ".join(reasons[:_MOST_REASONS])))
    subjects = [each.case.subject for each in group]
    places = dict.fromkeys(
        "stand-ins" if each.is_stand_in else _place(each, sides) for each in subjects
    )
    finding = structs.replace(finding, ran_on=tuple(places)[:MAX_SUBJECTS])
    if first.verdict in ("passed", "new"):
        return _with_figures(finding, max(group, key=_share_of_its_limit))
    shown = smallest(min(group, key=lambda each: sum(each.case.tokens())))
    finding = structs.replace(
        finding,
        request=_cut(f"On {_place(shown.case.subject, sides)}:\n{shown.case.describe()}"),
        base=_account(shown.base),
        head=_account(shown.head),
        note=_cut(shown.note),
    )
    return _with_figures(finding, shown)


def _with_figures(finding: CheckFinding, judged: JudgedCase) -> CheckFinding:
    """Give figures only if they are what decided."""
    head = judged.head
    if not isinstance(head, SideReading) or head.error is None or head.limit is None:
        return finding
    if finding.verdict in ("failed", "changed") and head.right:
        return finding
    base_error = judged.base.error if isinstance(judged.base, SideReading) else None
    return structs.replace(
        finding,
        error=_figure(head.error),
        base_error=None if base_error is None else _figure(base_error),
        allowed_error=_figure(head.limit),
    )


def _figure(value: float) -> float:
    return significant(min(value, MAX_AMOUNT), 4)


def _share_of_its_limit(judged: JudgedCase) -> float:
    head = judged.head
    return (
        head.error / head.limit
        if isinstance(head, SideReading) and head.error and head.limit
        else 0
    )


def _place(subject: CheckSubject, sides: CheckedSides) -> str:
    float_type = sides.head.float_type(subject) or sides.base.float_type(subject)
    place = f"{subject.title} in {float_type}" if float_type else subject.title
    return as_label(place)


def _why_skipped(judged: JudgedCase) -> str:
    for result in (judged.head, judged.base):
        if isinstance(result, Declined):
            return result.reason
    return judged.note or "only another version of the same engine can judge it"


def _account(result: SideResult) -> str:
    if isinstance(result, Declined):
        return _cut(f"{'raises' if result.raised else 'cannot do it'}: {result.reason}")
    if isinstance(result, Crash):
        detail = with_engine_paths(result.detail)
        if len(detail) > _MOST_CHARACTERS:
            detail = "..." + detail[-_MOST_CHARACTERS:]
        return f"crashes:\n{neutralise(detail).strip()}"
    return _cut(result.account)


def _cut(text: str) -> str:
    return neutralise(text)[:_MOST_CHARACTERS]
