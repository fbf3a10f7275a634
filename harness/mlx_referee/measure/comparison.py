"""How far each of a request's replies lies from what it should be. Pure.

A reply is held to its golden step. Where there is none, as after a prefill chunk or at a length
that was drawn for this run, the baseline's reply to the same tokens stands in.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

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
        ours.append(errors_of(top, sketch, given))
        theirs.append(errors_of(top, sketch, trusted))
    in_golden = np.array([step is not None for step in steps])
    return Compared(request, positions, in_golden, np.array(ours, ERRORS), np.array(theirs, ERRORS))


def errors_of(top: dict[int, float], sketch: Sequence[float], given: Reading) -> tuple[float, ...]:
    """Return one row of ERRORS."""
    # A token that one list lacks is known only to lie at or under that list's last logit.
    logits, last = dict(zip(given.ids, given.logits, strict=True)), min(top.values())
    differences = [logits.get(token, given.logits[-1]) - logit for token, logit in top.items()]
    intruders = [logits[token] - last for token in given.ids[:TOP_LOGITS] if token not in top]
    mean, expected = sum(differences) / TOP_LOGITS, next(iter(top))

    def largest(offset: float) -> float:
        return max(*(abs(d - offset) for d in differences), *(d - offset for d in intruders))

    return (
        math.dist(differences, [mean] * TOP_LOGITS) / math.sqrt(TOP_LOGITS),
        math.dist(sketch, given.sketch) / math.sqrt(len(sketch)),
        largest(mean),
        largest(0),
        top[expected] - top.get(given.ids[0], last),
        expected,
        given.ids[0],
    )


def rms(values: NDArray[np.floating]) -> float:
    return math.sqrt(np.square(values).mean()) if len(values) else 0.0
