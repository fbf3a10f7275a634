from pathlib import Path

import pytest

from mlx_referee.compare.checks.checked_side import CheckSubject
from mlx_referee.compare.checks.lanes import in_lanes
from mlx_referee.compare.checks.own_sampler import OwnSamplerCase

MODEL = CheckSubject("the model", None)
SUBJECTS = [MODEL, MODEL.in_its_own_type(), CheckSubject("its miniature", Path("small"))]
CASES = [OwnSamplerCase(check="decode", subject=each) for _ in range(20) for each in SUBJECTS]


@pytest.mark.parametrize("count", [1, 2, 3, 7, 12])
def test_each_case_is_in_one_lane_in_its_order(count):
    lanes = in_lanes(CASES, count)
    places = [[CASES.index(case) for case in lane] for lane in lanes]
    assert len(lanes) == count
    assert sorted(place for lane in places for place in lane) == list(range(len(CASES)))
    assert all(lane == sorted(lane) for lane in places)
    assert count < 3 or all(len({case.subject for case in lane}) == 1 for lane in lanes)
