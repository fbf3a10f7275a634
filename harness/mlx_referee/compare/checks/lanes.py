"""Shares a side's cases out among several workers. Pure.

Each model has kernels of its own. So a lane keeps to one, and they all compile at the same time.
"""

from collections.abc import Sequence
from typing import Any

from mlx_referee.compare.checks.case import CheckCase

Lane = list[CheckCase[Any]]
_LEAST_TO_SPLIT = 12
"""With fewer cases, a further worker would take longer to load than it saves."""


def in_lanes(cases: Sequence[CheckCase[Any]], count: int) -> list[Lane]:
    """Give at most `count` lanes. The first has the first case, and each keeps the cases' order."""
    by_model: dict[object, Lane] = {}
    for case in cases:
        subject = case.subject
        by_model.setdefault(None if subject.is_stand_in else subject, []).append(case)
    lanes = sorted(by_model.values(), key=len)
    while len(lanes) > count:
        lanes = sorted([lanes[0] + lanes[1], *lanes[2:]], key=len)
    while 0 < len(lanes) < count and len(lanes[-1]) >= _LEAST_TO_SPLIT:
        lanes = sorted([*lanes[:-1], lanes[-1][::2], lanes[-1][1::2]], key=len)
    places = {case: place for place, case in enumerate(cases)}
    ordered = [sorted(lane, key=places.__getitem__) for lane in lanes]
    return sorted(ordered, key=lambda lane: places[lane[0]])
