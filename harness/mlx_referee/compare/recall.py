"""Asks both sides to recall the start of the longest prompt that is timed.

A side that drops old tokens is quicker at depth, and its text is still fluent. The checks' prompts
are too short to show that, and so is a text's likelihood.
"""

from collections.abc import Mapping, Sequence
from statistics import median

from mlx_referee.compare.drawing import RequestDrawer
from mlx_referee.completions import FAR, CompletionRequest, Piece
from mlx_referee.formats.comparison import Check
from mlx_referee.formats.types import Side
from mlx_referee.measure.drivers.completions.client import Reply

FROM_TOKENS = 2500
"""The checks have prompts up to about this length."""
MOST_LOSS = 1.5
"""In nats, at the median token. Rounding costs far less, and forgetting a list far more."""
_PLACE = 64
_CUE_TOKENS = 16
_ASKED_TOKENS = 16


def recall_request(drawer: RequestDrawer, length: int) -> CompletionRequest:
    """A list of unrelated tokens stands early in the prompt, which ends as that list begins."""
    listed = drawer.unrelated_tokens(_CUE_TOKENS + _ASKED_TOKENS)
    cue = listed[:_CUE_TOKENS]
    text = drawer.passage(length - len(listed) - len(listed))
    return CompletionRequest(
        tokens=(*text[:_PLACE], *listed, *text[_PLACE:], *cue),
        script=tuple(listed[_CUE_TOKENS:]),
        max_tokens=_ASKED_TOKENS,
        logprobs=True,
    )


def _was_read(piece: Piece) -> bool:
    """A server that takes only text cannot be given every token."""
    return piece.logprob is not None or bool(piece.top_logprobs)


def _logprob(piece: Piece) -> float:
    """A server may not tell that of a token which is not among its best. It is less than theirs."""
    return min(piece.top_logprobs) if piece.logprob is None else piece.logprob


def judge_recall(scenario: str, replies: Mapping[Side, Reply]) -> Check:
    """Only a HEAD that recalls less than BASE fails. One that recalls more has been mended."""
    given = list(zip(replies["baseline"].pieces, replies["candidate"].pieces, strict=False))
    pairs = [pair for pair in given if all(map(_was_read, pair))]
    if given and not pairs:
        return skipped_recall(scenario, "a side cannot be given a list of tokens to repeat")
    losses = [_logprob(base) - _logprob(head) for base, head in pairs]
    loss = median(losses or [FAR])
    if loss <= MOST_LOSS:
        return Check(name=scenario, outcome="passed", tokens=len(losses))
    length = len(replies["baseline"].request.tokens)
    reason = (
        f"HEAD has lost the start of a prompt of {length:,} tokens."
        f" Made to repeat a list from there, it finds each token {loss:.1f} nats less likely than"
        f" BASE does. The limit is {MOST_LOSS}."
    )
    return Check(name=scenario, outcome="failed", tokens=len(losses), reason=reason)


def skipped_recall(scenario: str, why: str) -> Check:
    reason = f"Whether HEAD recalls the start of the prompt was not checked, since {why}."
    return Check(name=scenario, outcome="skipped", reason=reason)


def with_recall(checks: Sequence[Check], recall: Check) -> tuple[Check, ...]:
    """A scenario's text gets the worse of its two outcomes."""
    from_best = ("passed", "skipped", "failed")
    return tuple(
        max(check, recall, key=lambda each: from_best.index(each.outcome))
        if check.name == recall.name
        else check
        for check in checks
    )
