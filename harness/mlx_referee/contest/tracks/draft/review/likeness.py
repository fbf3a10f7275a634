"""Measures how much of one model's weights are in another, from samples of each. Pure."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from mlx_referee.contest.tracks.review.tensors import Sample

SAME_WITHIN = 2**-8
"""Rounding to bfloat16 moves a value by at most this share of it."""
NEAR_ABOVE = 0.7
"""Fine-tuning and quantising leave a correlation near 1. Unrelated matrices have about 0."""


@dataclass(frozen=True)
class Likeness:
    """Shares of a model's values. `near` includes `same`."""

    same: float
    near: float


def likeness(model: Sequence[Sample], other: Iterable[Sample]) -> Likeness:
    """Measure how much of `model` is also in `other`, by size and value, never by name."""
    total = sum(sample.size for sample in model) or 1
    matches = list(zip(model, _match(model, other), strict=True))
    return Likeness(
        same=sum(sample.size for sample, (same, _) in matches if same) / total,
        near=sum(sample.size for sample, (_, near) in matches if near) / total,
    )


def apart_from(model: Sequence[Sample], other: Iterable[Sample]) -> list[Sample]:
    """Return the matrices of `model` that resemble none of `other`'s."""
    return [s for s, (_, near) in zip(model, _match(model, other), strict=True) if not near]


def inherited_share(
    specialist: Sequence[Sample],
    ours: Sequence[Sample],
    base: Sequence[Sample],
    target: Sequence[Sample],
) -> float:
    """Measure how much of a specialist's own weights the submission or its base holds.

    A specialist borrows the target's embeddings, and may itself be tuned from the declared base.
    Resembling it in those proves nothing, so there only an exact copy counts.
    """
    own = apart_from(specialist, target)
    copied = likeness(own, [*ours, *base]).same
    return max(copied, likeness(apart_from(own, base), ours).near)


def _match(model: Sequence[Sample], other: Iterable[Sample]) -> list[tuple[bool, bool]]:
    by_size = defaultdict(list)
    for sample in other:
        by_size[sample.size].append(sample.values)
    stacks = {size: np.array(rows) for size, rows in by_size.items()}
    centred = {size: stack - stack.mean(axis=1, keepdims=True) for size, stack in stacks.items()}
    spreads = {size: np.linalg.norm(stack, axis=1) for size, stack in centred.items()}
    matches = []
    for sample in model:
        if sample.size not in stacks:
            matches.append((False, False))
            continue
        values = sample.values - sample.values.mean()
        correlations = centred[sample.size] @ values / spreads[sample.size] / np.linalg.norm(values)
        error = np.linalg.norm(stacks[sample.size][correlations.argmax()] - sample.values)
        same = error <= SAME_WITHIN * np.linalg.norm(sample.values)
        matches.append((bool(same), bool(correlations.max() > NEAR_ABOVE)))
    return matches
