"""What a grade may excuse, and what it cannot see."""

from pathlib import Path

import pytest

from mlx_referee.compare.checks.case import SideReading
from mlx_referee.compare.checks.checked_side import THE_MODEL, CheckSubject
from mlx_referee.compare.checks.finite import FiniteCase
from mlx_referee.compare.checks.graded_cases import mark_graded
from mlx_referee.compare.checks.plain_pass import PlainPassCase
from mlx_referee.compare.checks.verdicts import JudgedCase
from mlx_referee.compare.side_options import lossy_onset
from mlx_referee.completions import FAR, PlainRow
from support.challenges import referee


def changed(subject, length, error):
    case = PlainPassCase(check="plain-pass", subject=subject, length=length, vocabulary=9, seed=0)
    head = SideReading(False, "", error=error)
    return JudgedCase(case=case, verdict="changed", base=SideReading(True, ""), head=head)


@pytest.mark.parametrize(
    ("subject", "long_error", "graded"),
    [
        (THE_MODEL, 0.02, [True, True]),
        (THE_MODEL, 3.0, [True, False]),
        (CheckSubject("the miniature", Path("small")), 0.02, [False, False]),
    ],
)
def test_a_grade_covers_only_a_real_models_change_of_one_size(subject, long_error, graded):
    judged = [changed(subject, 64, 0.008), changed(subject, 1272, long_error)]
    assert [each.is_graded for each in mark_graded(judged, subject, share_weights=True)] == graded


@pytest.mark.parametrize(("best", "right"), [(-0.5, True), (FAR, False), (-FAR, False)])
def test_a_conversion_must_not_overflow_in_its_own_type(best, right):
    case = FiniteCase(check="own-type", subject=THE_MODEL, vocabulary=9, seed=0)
    rows = [PlainRow((-1.0,), (1,), (-1.0,)), PlainRow((-FAR,), (1,), (best,))]
    assert case.read(rows, rows, rows).right is right


def test_a_quantised_cache_is_graded_from_where_the_engine_begins_it():
    assert lossy_onset({"kv_bits": 4}) == 5000
    assert lossy_onset({"kv_bits": 4, "quantized_kv_start": 0}) == 0


def test_a_lossy_cache_on_base_alone_is_refused():
    result = referee("compare", "--model", "mini:llama", "--base-option", "kv_bits=4", expect=2)
    assert "Give it with --head-option" in result.stderr
