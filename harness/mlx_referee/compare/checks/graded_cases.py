"""Says which of the plain pass's changes a grade measures, and so `--max-kl` may excuse. Pure."""

from collections.abc import Sequence
from dataclasses import replace

from mlx_referee.compare.checks.case import SideReading
from mlx_referee.compare.checks.checked_side import THE_MODEL, CheckSubject
from mlx_referee.compare.checks.names import PLAIN_PASS
from mlx_referee.compare.checks.verdicts import JudgedCase

MOST_GROWTH = 5
"""A longer text's error may be this many times the shortest's, and still be the same change."""


def mark_graded(
    judged: Sequence[JudgedCase], named: CheckSubject, *, share_weights: bool
) -> list[JudgedCase]:
    """A grade is of the `named` model, on short texts.

    So a change that shows only on a long text, or is far larger there, is not graded. Nor is one
    that only random weights can grade. And where the weights explain the model's change, they do
    not explain a miniature's, which both sides share.
    """
    shortest: dict[CheckSubject, JudgedCase] = {}
    for each in judged:
        if each.case.check == PLAIN_PASS:
            shortest.setdefault(each.case.subject, each)
    subjects = {subject for subject, each in shortest.items() if _has_other_logits(each)}
    if named != THE_MODEL or named not in subjects:
        return list(judged)
    if not share_weights:
        subjects = {named}

    def is_graded(each: JudgedCase) -> bool:
        subject = each.case.subject
        if subject not in subjects or not _has_other_logits(each):
            return False
        return _error(each) <= MOST_GROWTH * _error(shortest[subject])

    return [replace(each, is_graded=is_graded(each)) for each in judged]


def _error(judged: JudgedCase) -> float:
    return (judged.head.error or 0) if isinstance(judged.head, SideReading) else 0


def _has_other_logits(judged: JudgedCase) -> bool:
    is_a_change = judged.case.check == PLAIN_PASS and judged.verdict == "changed"
    return is_a_change and isinstance(judged.head, SideReading)
