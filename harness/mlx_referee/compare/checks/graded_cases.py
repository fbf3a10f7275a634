"""Says which of the plain pass's changes a grade measures, and so `--max-kl` may excuse. Pure."""

from collections.abc import Sequence
from dataclasses import replace

from mlx_referee.compare.checks.case import SideReading
from mlx_referee.compare.checks.checked_side import CheckSubject
from mlx_referee.compare.checks.names import PLAIN_PASS
from mlx_referee.compare.checks.verdicts import JudgedCase


def mark_graded(
    judged: Sequence[JudgedCase], named: CheckSubject, *, share_weights: bool
) -> list[JudgedCase]:
    """A grade is of the `named` model, on short texts.

    So a change that shows only on a long text, or only on a miniature, is not graded. And where the
    weights explain the model's change, they do not explain a miniature's, which both sides share.
    """
    shortest: dict[CheckSubject, JudgedCase] = {}
    for each in judged:
        if each.case.check == PLAIN_PASS:
            shortest.setdefault(each.case.subject, each)
    subjects = {subject for subject, each in shortest.items() if _has_other_logits(each)}
    if named not in subjects:
        return list(judged)
    if not share_weights:
        subjects = {named}
    return [
        replace(each, is_graded=each.case.subject in subjects and _has_other_logits(each))
        for each in judged
    ]


def _has_other_logits(judged: JudgedCase) -> bool:
    is_a_change = judged.case.check == PLAIN_PASS and judged.verdict == "changed"
    return is_a_change and isinstance(judged.head, SideReading)
