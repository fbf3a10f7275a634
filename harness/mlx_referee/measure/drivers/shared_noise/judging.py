"""Judges replayed texts: the logits by the accuracy budget, and the tokens by their gaps. Pure."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from mlx_referee.errors import Code
from mlx_referee.measure.accuracy import AllReplies, RequestErrors
from mlx_referee.measure.drivers.shared_noise.gaps import gap_limits
from mlx_referee.measure.fidelity import Budget, Fault, SamplingCheck, Verdict
from mlx_referee.measure.scenarios.turns import Completion, Turn

_SAMPLER_AT_FAULT = (
    "The logits do not explain that. Check the noise, the temperature and the order."
)


class JudgedSamples(NamedTuple):
    verdict: Verdict
    """Its fault covers the gaps too."""
    sampling: SamplingCheck


def judge_samples(rule: Budget, requests: Sequence[RequestErrors]) -> JudgedSamples:
    """Hold a side to the baseline as a whole, and then in each part that it could tell apart."""
    whole = _judge_together(rule, requests)
    if whole.verdict.fault is not None:
        return whole
    parts = {f"scenario {name}": part for name, part in by_scenario(requests).items()}
    parts["the later turns"] = [each for each in requests if _turn_of(each).number > 0]
    for name, part in parts.items():
        if not 0 < len(part) < len(requests):
            continue
        if fault := _judge_together(rule.for_a_part(), part).verdict.fault:
            named = Fault(fault.code, f"In {name}: {fault.reason}")
            return JudgedSamples(replace(whole.verdict, fault=named), whole.sampling)
    return whole


def by_scenario(requests: Sequence[RequestErrors]) -> dict[str, list[RequestErrors]]:
    scenarios = defaultdict(list)
    for each in requests:
        scenarios[_turn_of(each).scenario].append(each)
    return dict(sorted(scenarios.items()))


def baseline_fault(rule: Budget, baseline: Sequence[RequestErrors]) -> Fault | None:
    """Judge the baseline, which `baseline` has in the candidate's place.

    Its own gaps cannot be its allowance. So they are held to twice what its logit error explains.
    """
    if fault := judge_samples(rule, baseline).verdict.fault:
        return fault
    replies = AllReplies.of(baseline)
    errors = replies.baseline
    limits = gap_limits(
        margins=errors["margin"],
        baseline_errors=errors["top"],
        baseline_gaps=np.zeros(1),
        usual=2 * rule.usual_error(replies, "top"),
        budget=rule.budget,
    )
    found = limits.tally(errors["gap"])
    if limits.allows(found):
        return None
    reason = f"{found.tokens:,} of {len(errors):,} tokens are not the reference's sample."
    return Fault(Code.WRONG_TOKEN, reason, int(errors["gap"].argmax()))


def naming_the_sampler(rule: Budget, requests: Sequence[RequestErrors], fault: Fault) -> Fault:
    """With right logits and another token, say that the sampler is at fault."""
    if fault.reply is None or not fault.reason.startswith("A logit"):
        return fault
    error = AllReplies.of(requests).candidate[fault.reply]
    logits_are_right = error["largest"] <= rule.judge(requests).logit_limit
    if logits_are_right and error["chosen"] != error["expected"]:
        return replace(fault, reason=_SAMPLER_AT_FAULT)
    return fault


def _turn_of(errors: RequestErrors) -> Turn:
    return cast(Completion, errors.request).turn


def _judge_together(rule: Budget, requests: Sequence[RequestErrors]) -> JudgedSamples:
    verdict = rule.judge(requests)
    replies = AllReplies.of(requests)
    gaps = replies.candidate["gap"]
    limits = gap_limits(
        margins=replies.candidate["margin"],
        baseline_errors=replies.baseline["top"],
        baseline_gaps=replies.baseline["gap"],
        usual=rule.usual_error(replies, "top"),
        budget=rule.budget,
    )
    found = limits.tally(gaps)
    allowed = limits.allowed
    if verdict.fault is None and not limits.allows(found):
        reason = (
            f"{found.tokens:,} of {len(gaps):,} tokens are not the reference's sample, and rounding"
            f" explains {allowed.tokens:,}. Their gaps add up to {found.gaps:.3g}, and the limit is"
            f" {allowed.gaps:.3g}. Accept a draft only if it is the exact sample."
        )
        verdict = replace(verdict, fault=Fault(Code.WRONG_TOKEN, reason, int(gaps.argmax())))
    sampling = SamplingCheck(
        tokens=len(gaps),
        candidate=found,
        baseline=limits.tally(replies.baseline["gap"]),
        allowed=allowed,
    )
    return JudgedSamples(verdict, sampling)
