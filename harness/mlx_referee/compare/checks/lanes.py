"""Shares a side's cases out among several workers. Pure.

Each model, and each of its types, has kernels of its own. A lane keeps to one of them if it can,
so that all of them are compiled at the same time.
"""

from collections.abc import Sequence
from typing import Any

from mlx_referee.compare.checks import names
from mlx_referee.compare.checks.case import CheckCase

Lane = list[CheckCase[Any]]
_LEAST_TO_SPLIT = 40
"""With less weight, a further worker would take longer to load than it saves."""


def in_lanes(cases: Sequence[CheckCase[Any]], count: int) -> list[Lane]:
    """Give at most `count` lanes. The first has the first case, and each keeps the cases' order."""
    alike: dict[object, Lane] = {}
    for case in cases:
        alike.setdefault(_kernels_of(case), []).append(case)
    lanes = sorted(alike.values(), key=_weight)
    while len(lanes) > count:
        lanes = sorted([lanes[0] + lanes[1], *lanes[2:]], key=_weight)
    while 0 < len(lanes) < count and _weight(lanes[-1]) >= _LEAST_TO_SPLIT:
        lanes = sorted([*lanes[:-1], lanes[-1][::2], lanes[-1][1::2]], key=_weight)
    places = {case: place for place, case in enumerate(cases)}
    ordered = [sorted(lane, key=places.__getitem__) for lane in lanes]
    return sorted(ordered, key=lambda lane: places[lane[0]])


def _kernels_of(case: CheckCase[Any]) -> object:
    if case.check in names.TEXT_CHECKS:
        return names.TEXT_CHECKS
    if case.subject.is_stand_in:
        return case.check == names.SAMPLER
    return case.subject


def _weight(lane: Lane) -> float:
    """Estimate its time, in cases of a miniature."""
    return sum(map(_weight_of_case, lane))


def _weight_of_case(case: CheckCase[Any]) -> float:
    subject = case.subject
    if case.check in names.TEXT_CHECKS:
        return 0.2
    if subject.is_quantised:  # it may need a kernel that takes half a minute to compile
        return 25
    if subject.folder is None:  # in its own type it is loaded twice, and a GPU has plans to make
        return 3 if subject.float32 else 25
    return 1
