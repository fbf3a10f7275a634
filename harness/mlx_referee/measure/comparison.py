"""How far each of a request's replies lies from what it should be. Pure.

A reply is held to its golden step. Where there is none, as after a prefill chunk or at a length
that was drawn for this run, the baseline's reply to the same tokens stands in.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from mlx_referee.errors import Code, RunError
from mlx_referee.formats.golden import TOP_LOGITS, Case
from mlx_referee.measure.logits import Reading
from mlx_referee.measure.runtime import Script, turns_of

Errors = NDArray[np.void]
ERRORS = np.dtype(
    [
        ("top", float),  # the root mean square over the right top tokens, less the mean difference
        ("tail", float),  # the same over the whole vocabulary, from the sketches
        ("largest", float),  # the largest error in either top list, less that mean difference
        ("absolute", float),  # the same with nothing taken off
        ("gap", float),  # how far the chosen token lies under the right one, at least
        ("unexplained", float),  # the part of that gap which the reply's own logits do not explain
        ("expected", int),
        ("chosen", int),
    ]
)


@dataclass(frozen=True)
class Compared:
    """One request, with an entry in each array for each reply."""

    request: Case | Script
    positions: NDArray[np.intp]
    """How many tokens the runtime held."""
    in_golden: NDArray[np.bool_]
    candidate: Errors
    baseline: Errors
    """Zero where the baseline stands in."""

    @property
    def steps(self) -> NDArray[np.intp]:
        """0 for the reply to the whole prompt, and below 0 for a chunk before that."""
        return self.positions - len(self.request.prompt_tokens)


def compare(
    request: Case | Script,
    chunk_tokens: int,
    baseline: Sequence[Reading],
    candidate: Sequence[Reading],
) -> Compared:
    turns = turns_of(request.prompt_tokens, request.fed_tokens, chunk_tokens)
    positions = np.array(list(accumulate(len(turn.tokens) for turn in turns)))
    steps = [*[None] * (len(turns) - len(request.steps)), *request.steps]
    ours, theirs = [], []
    for step, trusted, given in zip(steps, baseline, candidate, strict=True):
        if given.size != trusted.size:
            sizes = f"{given.size:,} logits, and the baseline has {trusted.size:,}"
            raise RunError(Code.INVALID_LOGITS, f"A reply has {sizes}. Return one for each token.")
        ids, logits = (step.top_ids, step.top_logits) if step else (trusted.ids, trusted.logits)
        top = dict(zip(ids[:TOP_LOGITS], logits, strict=False))
        sketch = step.sketch if step and step.sketch else trusted.sketch
        ours.append(errors_of(top, sketch, given, trusted))
        theirs.append(errors_of(top, sketch, trusted, trusted))
    in_golden = np.array([step is not None for step in steps])
    return Compared(request, positions, in_golden, np.array(ours, ERRORS), np.array(theirs, ERRORS))


@dataclass(frozen=True)
class TopErrors:
    """How a reply's best logits differ from the right ones.

    The reply's are first counted from the one that it gives for the right best token. Subtracted as
    they came, values that are large enough would swallow the right logits in rounding, and every
    difference would be the same.
    """

    origin: float
    reported: dict[int, float]
    """The reply's logits, best first, less the origin."""
    differences: list[float]
    """For each of the right top tokens, the reported logit less the right one."""
    intruders: list[float]
    """The least such difference for each of the reply's top tokens that is not among them."""

    @classmethod
    def of(
        cls, right: Mapping[int, float], ids: Sequence[int], logits: Sequence[float]
    ) -> "TopErrors":
        # A token that one list lacks is known only to lie at or under that list's last logit.
        given = dict(zip(ids, logits, strict=True))
        origin = given.get(next(iter(right)), logits[-1])
        reported = {token: logit - origin for token, logit in given.items()}
        last_reported = reported[ids[-1]]
        last_right = min(right.values())
        return cls(
            origin=origin,
            reported=reported,
            differences=[reported.get(t, last_reported) - logit for t, logit in right.items()],
            intruders=[reported[t] - last_right for t in ids[:TOP_LOGITS] if t not in right],
        )

    @property
    def offset(self) -> float:
        return fmean(self.differences)

    @property
    def root_mean_square(self) -> float:
        return math.dist(self.differences, [self.offset] * TOP_LOGITS) / math.sqrt(TOP_LOGITS)

    def largest(self, offset: float) -> float:
        known = (abs(difference - offset) for difference in self.differences)
        return max(*known, *(difference - offset for difference in self.intruders))


def errors_of(
    top: dict[int, float], sketch: Sequence[float], given: Reading, trusted: Reading
) -> tuple[float, ...]:
    """Return one row of ERRORS, for a reply whose choice is its own best token."""
    errors = TopErrors.of(top, given.ids, given.logits)
    expected = next(iter(top))
    chosen = given.ids[0]
    gap = top[expected] - top.get(chosen, min(top.values()))
    unexplained = 0.0
    if chosen not in top:  # the baseline's list is longer, so it knows more
        further = dict(zip(trusted.ids, trusted.logits, strict=True))
        gap = max(gap, trusted.logits[0] - further.get(chosen, trusted.logits[-1]))
        unexplained = 0.0 if chosen in further else math.inf
    return (
        errors.root_mean_square,
        math.dist(sketch, given.sketch) / math.sqrt(len(sketch)),
        errors.largest(errors.offset),
        errors.largest(-errors.origin),
        gap,
        unexplained,
        expected,
        chosen,
    )


def rms(values: NDArray[np.floating]) -> float:
    return math.sqrt(np.square(values).mean()) if len(values) else 0.0
