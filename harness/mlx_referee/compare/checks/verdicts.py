"""The table of verdicts: what follows from what BASE and HEAD each did in one case. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from mlx_referee.compare.checks.case import CheckCase, SideReading
from mlx_referee.compare.checks.names import BATCH, DECODE, OWN_TYPE, PLAIN_PASS
from mlx_referee.completions import Declined
from mlx_referee.formats.comparison import CheckVerdict

NEARER = 0.5
"""With at most this share of BASE's error, HEAD is clearly nearer the truth."""
WORSE = 4
"""Where the models differ, HEAD may have up to this many times the error of a broken BASE."""


@dataclass(frozen=True)
class Crash:
    kind: str
    """The exception's class, or how the worker ended."""
    detail: str

    @property
    def last_line(self) -> str:
        return self.detail.strip().rpartition("\n")[2]


SideResult = SideReading | Declined | Crash


@dataclass(frozen=True, kw_only=True)
class CaseTerms:
    differs: bool = False
    can_be_accepted: bool = True
    must_match: bool = False
    share_an_engine: bool = True
    """If not, what one side lacks was never lost, and only our own answers hold them."""
    is_self_check: bool = False


@dataclass(frozen=True, kw_only=True)
class JudgedCase:
    case: CheckCase[Any]
    verdict: CheckVerdict
    base: SideResult
    head: SideResult
    note: str = ""
    """How the sides differ, or what else explains the verdict."""
    is_graded: bool = False


def verdict_of(base: SideResult, head: SideResult, terms: CaseTerms) -> CheckVerdict:
    if isinstance(head, Declined):
        return _if_head_declines(base, head, terms)
    if isinstance(head, Crash):
        return "already broken" if isinstance(base, Crash) and base.kind == head.kind else "failed"
    if head.right is False:
        return _if_head_is_wrong(base, head, terms)
    if isinstance(base, Crash):
        return "fixed"
    if isinstance(base, Declined):
        if terms.share_an_engine:
            return "new"
        return "passed" if head.right else "skipped"
    return _if_both_answer(base, head, terms)


def in_the_light_of(all_judged: Sequence[JudgedCase], judged: JudgedCase) -> JudgedCase:
    """Excuse a failure that other cases on that model explain."""
    if judged.verdict not in ("failed", "changed"):
        return judged
    model = judged.case.subject.in_float32()
    on_the_model = [each for each in all_judged if each.case.subject.in_float32() == model]
    if isinstance(judged.base, SideReading) and isinstance(judged.head, SideReading):
        if judged.case.check == PLAIN_PASS or not any(map(_changes_the_model, on_the_model)):
            return judged
        return _if_the_models_differ(judged, judged.base, judged.head)
    if isinstance(judged.head, Declined):
        return _if_head_refuses(judged, judged.head, on_the_model)
    if isinstance(judged.head, SideReading):
        return _if_only_head_answers(judged, on_the_model)
    return judged


def _changes_the_model(judged: JudgedCase) -> bool:
    if judged.case.check == PLAIN_PASS:
        is_nearer = judged.verdict == "already broken" and bool(judged.note)
        return judged.verdict in ("changed", "fixed") or is_nearer
    return judged.case.check == DECODE and judged.verdict == "fixed"


def _if_the_models_differ(judged: JudgedCase, base: SideReading, head: SideReading) -> JudgedCase:
    """HEAD cannot match BASE then, so that is not asked of it."""
    note = "the sides are not the same model, so BASE is no yardstick"
    if head.right is not False:
        return replace(judged, verdict="skipped", note=note)
    if base.right is False and base.error and head.error and head.error <= WORSE * base.error:
        return replace(judged, verdict="already broken", note="")
    return judged


def _if_head_refuses(
    judged: JudgedCase, refusal: Declined, others: Sequence[JudgedCase]
) -> JudgedCase:
    """To refuse what mostly went wrong, HEAD has to refuse it also where it went right."""
    paths = [each for each in others if not each.case.CAN_BE_ACCEPTED]
    by_base = [each.base for each in paths if each.head == refusal]
    wrong = sum(isinstance(each, SideReading) and each.right is False for each in by_base)
    if not (refusal.raised and wrong):
        return judged
    return replace(judged, verdict="fixed" if 2 * wrong > len(by_base) else "changed")


def _if_only_head_answers(judged: JudgedCase, others: Sequence[JudgedCase]) -> JudgedCase:
    """HEAD is wrong where BASE raised. That may be a fault that both show elsewhere."""
    checks = {judged.case.check}
    if judged.case.check == OWN_TYPE:  # it takes these paths too
        checks |= {DECODE, BATCH}
    broken = [
        each for each in others if each.case.check in checks and each.verdict == "already broken"
    ]
    if not any(isinstance(each.head, SideReading) for each in broken):
        return judged
    verdict: CheckVerdict = "fixed" if isinstance(judged.base, Crash) else "already broken"
    return replace(judged, verdict=verdict, note="HEAD now gets as far as a fault that both have.")


def _if_head_declines(base: SideResult, head: Declined, terms: CaseTerms) -> CheckVerdict:
    if isinstance(base, Declined) or not terms.share_an_engine:
        return "skipped"
    if not head.raised:
        return "changed"
    return "fixed" if isinstance(base, Crash) or base.right is False else "failed"


def _if_head_is_wrong(base: SideResult, head: SideReading, terms: CaseTerms) -> CheckVerdict:
    if isinstance(base, SideReading) and base.right is False:
        is_nearer = base.error and head.error and head.error <= NEARER * base.error
        if is_nearer or not terms.differs:
            return "already broken"
    return "changed" if terms.can_be_accepted else "failed"


def _if_both_answer(base: SideReading, head: SideReading, terms: CaseTerms) -> CheckVerdict:
    """HEAD is right here, or has no answer to be held to."""
    if head.right and base.right is False:
        return "fixed"
    if terms.is_self_check or not terms.share_an_engine:
        return "passed" if head.right else "skipped"
    if head.right and base.right is None:
        return "fixed"
    if head.right is None and base.right:
        return "changed"
    is_held_to_base = terms.must_match or head.right is None
    return "changed" if is_held_to_base and terms.differs else "passed"
