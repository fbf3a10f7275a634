"""Measures how much of one model's weights are in another, from samples of each. Pure."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from mlx_referee.contest.tracks.draft.review.samples import Sample

SAME_WITHIN = 2**-8
"""Rounding to bfloat16 moves a value by at most this share of it."""
NEAR_ABOVE = 0.7
"""Fine-tuning and quantising leave a correlation near 1. Unrelated matrices have about 0."""


@dataclass(frozen=True)
class Likeness:
    """Shares of a model's values. `near` includes `same`."""

    same: float
    near: float


@dataclass(frozen=True)
class _Resemblance:
    """How one matrix compares with the closest matrix of its size in another model."""

    sample: Sample
    is_same: bool
    is_near: bool


def likeness(model: Sequence[Sample], other: Iterable[Sample]) -> Likeness:
    """Measure how much of `model` is also in `other`, by size and value, never by name."""
    total = sum(sample.size for sample in model)
    if total == 0:
        return Likeness(same=0.0, near=0.0)
    matrices = _resemblances(model, other)
    same = sum(matrix.sample.size for matrix in matrices if matrix.is_same)
    near = sum(matrix.sample.size for matrix in matrices if matrix.is_near)
    return Likeness(same=same / total, near=near / total)


def apart_from(model: Sequence[Sample], other: Iterable[Sample]) -> list[Sample]:
    """Return the matrices of `model` that resemble none of `other`'s."""
    return [matrix.sample for matrix in _resemblances(model, other) if not matrix.is_near]


def inherited_share(
    specialist: Sequence[Sample],
    *,
    submitted: Sequence[Sample],
    base: Sequence[Sample],
    target: Sequence[Sample],
) -> float:
    """Measure how much of a specialist's own weights the submission or its base holds.

    A specialist borrows the target's embeddings, and may itself be tuned from the declared base.
    Resembling it in those proves nothing, so there only an exact copy counts.
    """
    own = apart_from(specialist, target)
    copied = likeness(own, [*submitted, *base]).same
    resembled = likeness(apart_from(own, base), submitted).near
    return max(copied, resembled)


def _resemblances(model: Sequence[Sample], other: Iterable[Sample]) -> list[_Resemblance]:
    by_size = defaultdict(list)
    for sample in other:
        by_size[sample.size].append(sample)
    stacks = {size: _SampleStack(samples) for size, samples in by_size.items()}
    resemblances = []
    for sample in model:
        if sample.size in stacks:
            resemblances.append(stacks[sample.size].compare(sample))
        else:
            resemblances.append(_Resemblance(sample, is_same=False, is_near=False))
    return resemblances


class _SampleStack:
    """The samples of a model's matrices of one size, with a row for each."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self._rows = np.array([sample.values for sample in samples])
        self._centred = self._rows - self._rows.mean(axis=1, keepdims=True)
        self._spreads = np.linalg.norm(self._centred, axis=1)

    def compare(self, sample: Sample) -> _Resemblance:
        centred = sample.values - sample.values.mean()
        correlations = self._centred @ centred / self._spreads / np.linalg.norm(centred)
        closest = self._rows[correlations.argmax()]
        error = np.linalg.norm(closest - sample.values)
        return _Resemblance(
            sample,
            is_same=bool(error <= SAME_WITHIN * np.linalg.norm(sample.values)),
            is_near=bool(correlations.max() > NEAR_ABOVE),
        )
