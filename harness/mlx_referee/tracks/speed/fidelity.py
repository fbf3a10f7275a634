"""Compares a worker's answer with a golden step. Pure."""

from dataclasses import dataclass

from mlx_referee.errors import Code
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.golden import Step
from mlx_referee.formats.types import Device
from mlx_referee.tracks.runtime import Top


@dataclass(frozen=True)
class Comparison:
    """`error` is the largest provable distance between the two sets of logits, at `token`."""

    fault: Code | None
    error: float
    token: int


def tolerance_key(recorded_on: Device, device: Device) -> str:
    return "tolerance" if recorded_on == device == "cpu" else "gpu_tolerance"


def tolerance_for(challenge: Challenge, recorded_on: Device, device: Device) -> float:
    return float(getattr(challenge.fidelity, tolerance_key(recorded_on, device)))


def near_ties(step: Step, tolerance: float) -> list[int]:
    """The tokens that could lead if every logit moved by the tolerance, best first."""
    bar = step.top_logits[0] - 2 * tolerance
    return [
        token for token, logit in zip(step.top_ids, step.top_logits, strict=True) if logit >= bar
    ]


def compare(step: Step, answer: Top, tolerance: float) -> Comparison:
    if len(answer.ids) != len(step.top_ids):
        return Comparison(Code.INVALID_LOGITS, 0, answer.ids[0])
    golden = dict(zip(step.top_ids, step.top_logits, strict=True))
    given = dict(zip(answer.ids, answer.logits, strict=True))
    errors = {}
    for ours, theirs in ((golden, given), (given, golden)):
        # A token that one list lacks is known only to lie at or under that list's last logit.
        last = min(theirs.values())
        for token, logit in ours.items():
            errors[token] = abs(logit - theirs[token]) if token in theirs else max(logit - last, 0)
    worst = max(errors, key=errors.__getitem__)

    fault = None
    if answer.ids[0] not in near_ties(step, tolerance):
        fault = Code.WRONG_TOKEN
    elif errors[worst] > tolerance:
        fault = Code.LOGIT_DRIFT
    return Comparison(fault, errors[worst], worst)
