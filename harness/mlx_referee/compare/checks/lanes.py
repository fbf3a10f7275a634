"""Shares a side's cases out among several workers, so that all end at about the same time. Pure.

Each model, and each of its types, has to be loaded and has kernels of its own. So its cases go to
as few lanes as they can.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from mlx_referee.compare.checks import names
from mlx_referee.compare.checks.case import CheckCase
from mlx_referee.compare.checks.checked_side import LaneTerms

Lane = list[CheckCase[Any]]
_LEAST_SECONDS = 4
"""With less to do, a further worker would take longer to load than it saves."""
_LONGER_EACH_TRY = 1.03


class _CaseSeconds(NamedTuple):
    """What a kind of case takes on a GPU, roughly, with a small model."""

    with_kernels: float
    compiling: float


_OF_TEXT = _CaseSeconds(0.13, 1.2)
_ON_A_STAND_IN = _CaseSeconds(0.35, 4)
_ON_A_MINIATURE = _CaseSeconds(0.38, 1.2)
_ON_A_MINIATURE_IN_16_BITS = _CaseSeconds(1.2, 15)
_ON_THE_MODEL = _CaseSeconds(1.4, 3)
_ON_THE_MODEL_IN_16_BITS = _CaseSeconds(6.5, 35)


def in_lanes(cases: Sequence[CheckCase[Any]], terms: LaneTerms) -> list[Lane]:
    """The first lane has the first case, and each keeps the cases' order."""
    alike: dict[object, Lane] = {}
    for case in cases:
        alike.setdefault(_kernels_of(case), []).append(case)
    seconds = {
        case: _estimate(case).with_kernels if terms.have_kernels else _estimate(case).compiling
        for case in cases
    }

    allowed = max(sum(seconds.values()) / terms.workers, _LEAST_SECONDS)
    while True:
        lanes = _packed(alike.values(), seconds, allowed)
        with_the_model = sum(map(loads_the_model, lanes))
        if len(lanes) <= terms.workers and with_the_model <= terms.workers - terms.small:
            break
        allowed *= _LONGER_EACH_TRY
    places = {case: place for place, case in enumerate(cases)}
    ordered = [sorted(lane, key=places.__getitem__) for lane in lanes]
    return sorted(ordered, key=lambda lane: places[lane[0]])


def _packed(
    groups: Iterable[Lane], seconds: Mapping[CheckCase[Any], float], allowed: float
) -> list[Lane]:
    """Cut up the groups that are too long for a lane, and put together the parts that fit one."""

    def seconds_in(lane: Lane) -> float:
        return sum(seconds[case] for case in lane)

    parts = []
    for group in groups:
        ways = min(math.ceil(seconds_in(group) / allowed), len(group))
        parts += [group[start::ways] for start in range(ways)]
    lanes: list[Lane] = []
    for part in sorted(parts, key=seconds_in, reverse=True):
        lightest = min(lanes, key=seconds_in, default=None)
        if lightest and seconds_in(lightest + part) <= allowed:
            lightest.extend(part)
        else:
            lanes.append(part)
    return lanes


def loads_the_model(lane: Lane) -> bool:
    return any(case.subject.folder is None for case in lane)


def _kernels_of(case: CheckCase[Any]) -> object:
    if case.check in names.TEXT_CHECKS:
        return names.TEXT_CHECKS
    if case.subject.is_stand_in:
        return case.check == names.SAMPLER
    return case.subject


def _estimate(case: CheckCase[Any]) -> _CaseSeconds:
    subject = case.subject
    if case.check in names.TEXT_CHECKS:
        return _OF_TEXT
    if subject.is_stand_in:
        return _ON_A_STAND_IN
    if subject.folder is None:
        return _ON_THE_MODEL if subject.float32 else _ON_THE_MODEL_IN_16_BITS
    return _ON_A_MINIATURE if subject.float32 else _ON_A_MINIATURE_IN_16_BITS
