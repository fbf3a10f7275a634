"""The rule by which a reply counts as the reference model's. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass

from mlx_referee.errors import Code
from mlx_referee.formats.golden import Case, Step
from mlx_referee.measure.runtime import Top


@dataclass(frozen=True)
class Comparison:
    """`error` is the largest provable distance between the two sets of logits, at `token`."""

    fault: Code | None
    error: float
    token: int


@dataclass(frozen=True)
class Mismatch:
    code: Code
    case: Case
    index: int
    answer: Top
    comparison: Comparison
    tolerance: float


@dataclass(frozen=True)
class FidelityRule:
    """Every top logit lies within `tolerance` of the golden's."""

    tolerance: float

    def near_ties(self, step: Step) -> list[int]:
        """Return the tokens that could lead if every logit moved by the tolerance, best first."""
        bar = step.top_logits[0] - 2 * self.tolerance
        return [t for t, logit in zip(step.top_ids, step.top_logits, strict=True) if logit >= bar]

    def compare(self, step: Step, answer: Top) -> Comparison:
        if len(answer.ids) != len(step.top_ids):
            return Comparison(Code.INVALID_LOGITS, 0, answer.ids[0])
        golden = dict(zip(step.top_ids, step.top_logits, strict=True))
        given = dict(zip(answer.ids, answer.logits, strict=True))
        errors = {}
        for ours, theirs in ((golden, given), (given, golden)):
            # A token that one list lacks is known only to lie at or under that list's last logit.
            last = min(theirs.values())
            for t, logit in ours.items():
                errors[t] = abs(logit - theirs[t]) if t in theirs else max(logit - last, 0)
        worst = max(errors, key=errors.__getitem__)
        fault = None
        if answer.ids[0] not in self.near_ties(step):
            fault = Code.WRONG_TOKEN
        elif errors[worst] > self.tolerance:
            fault = Code.LOGIT_DRIFT
        return Comparison(fault, errors[worst], worst)

    def first_mismatch(self, case: Case, answers: Sequence[Top]) -> Mismatch | None:
        for index, (step, answer) in enumerate(zip(case.steps, answers, strict=True)):
            if (found := self.compare(step, answer)).fault:
                return Mismatch(found.fault, case, index, answer, found, self.tolerance)
        return None
