from pathlib import Path

import pytest

from mlx_referee.compare.checks.checked_side import CheckSubject, LaneTerms
from mlx_referee.compare.checks.lanes import in_lanes
from mlx_referee.compare.checks.own_sampler import OwnSamplerCase

MODEL = CheckSubject("the model", None)
MINIATURE = CheckSubject("its miniature", Path("small"))
SUBJECTS = [MODEL, MODEL.in_its_own_type(), MINIATURE]


def cases_on(*subjects, each):
    return [OwnSamplerCase(check="decode", subject=one) for _ in range(each) for one in subjects]


CASES = cases_on(*SUBJECTS, each=20)


@pytest.mark.parametrize("have_kernels", [False, True])
@pytest.mark.parametrize("count", [1, 2, 3, 7, 12])
def test_each_case_is_in_one_lane_in_its_order(count, have_kernels):
    lanes = in_lanes(CASES, LaneTerms(workers=count, have_kernels=have_kernels))
    places = [[CASES.index(case) for case in lane] for lane in lanes]
    assert count * 3 / 4 <= len(lanes) <= count
    assert sorted(place for lane in places for place in lane) == list(range(len(CASES)))
    assert all(lane == sorted(lane) for lane in places)
    assert places[0][0] == 0


@pytest.mark.parametrize("small", range(9))
def test_no_more_lanes_load_the_model_than_have_room_for_it(small):
    lanes = in_lanes(CASES, LaneTerms(workers=9, small=small, have_kernels=True))
    assert sum(any(case.subject.folder is None for case in lane) for lane in lanes) <= 9 - small


def test_slow_kernels_are_compiled_side_by_side_but_kept_ones_need_no_lanes():
    cases = cases_on(MINIATURE.in_its_own_type(), each=3)
    assert len(in_lanes(cases, LaneTerms(workers=9))) == 3
    assert len(in_lanes(cases, LaneTerms(workers=9, have_kernels=True))) == 1
