"""Holds each reply to its golden step. Pure.

Where there is none, as after a prefill chunk or at a length that was drawn for this run, the
baseline's reply to the same tokens stands in.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from mlx_referee.errors import Code, RunError
from mlx_referee.formats.golden import TOP_LOGITS, GoldenStep
from mlx_referee.measure.accuracy import ReplyError, RequestErrors, TopErrors, as_errors
from mlx_referee.measure.drivers.fed_tokens.logits import Reading
from mlx_referee.measure.drivers.fed_tokens.requests import FedRequest


class _RightReply(NamedTuple):
    top: dict[int, float]
    sketch: Sequence[float]


def compare_readings(
    request: FedRequest,
    chunk_tokens: int,
    baseline: Sequence[Reading],
    candidate: Sequence[Reading],
) -> RequestErrors:
    steps = request.steps(chunk_tokens)
    unrecorded = len(steps) - len(request.golden_steps)
    golden_steps = [*[None] * unrecorded, *request.golden_steps]
    candidate_errors = []
    baseline_errors = []
    for golden_step, trusted, given in zip(golden_steps, baseline, candidate, strict=True):
        require_size(given, trusted.size)
        right = _right_reply(golden_step, trusted)
        candidate_errors.append(_reply_error(right, given, trusted))
        baseline_errors.append(_reply_error(right, trusted, trusted))
    return RequestErrors(
        name=request.name,
        request=request,
        baseline_request=request,
        positions=np.array(list(accumulate(len(step.tokens) for step in steps))),
        has_reference=np.arange(len(steps)) >= unrecorded,
        candidate=as_errors(candidate_errors),
        baseline=as_errors(baseline_errors),
    )


def require_size(reading: Reading, vocabulary: int) -> None:
    if reading.size != vocabulary:
        sizes = f"{reading.size:,} logits, and the baseline has {vocabulary:,}"
        raise RunError(Code.INVALID_LOGITS, f"A reply has {sizes}. Return one for each token.")


def _right_reply(step: GoldenStep | None, baseline: Reading) -> _RightReply:
    if step is None:
        top = dict(zip(baseline.ids[:TOP_LOGITS], baseline.logits, strict=False))
        return _RightReply(top, baseline.sketch)
    return _RightReply(dict(zip(step.top_ids, step.top_logits, strict=True)), step.sketch)


def _reply_error(right: _RightReply, given: Reading, baseline: Reading) -> ReplyError:
    """A reply's choice is its own best token."""
    top = right.top
    errors = TopErrors.of(top, given.ids, given.logits)
    expected = next(iter(top))
    chosen = given.ids[0]
    gap = top[expected] - top.get(chosen, min(top.values()))
    unexplained = 0.0
    if chosen not in top:  # the baseline's list is longer, so it knows more
        further = dict(zip(baseline.ids, baseline.logits, strict=True))
        gap = max(gap, baseline.logits[0] - further.get(chosen, baseline.logits[-1]))
        unexplained = 0.0 if chosen in further else math.inf
    return ReplyError(
        top=errors.root_mean_square,
        tail=math.dist(right.sketch, given.sketch) / math.sqrt(len(right.sketch)),
        largest=errors.largest,
        gap=gap,
        unexplained=unexplained,
        expected=expected,
        chosen=chosen,
    )
