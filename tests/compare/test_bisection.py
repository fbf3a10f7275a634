import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_referee.compare.bisection import CONFIDENCE, Symptom, first_bad, judge_speed, try_commit
from mlx_referee.compare.plan import Work
from mlx_referee.compare.stopping import StopRule
from mlx_referee.stats import paired_estimate
from support.comparing import COMMIT, model_record


@given(st.data(), st.integers(1, 40))
def test_the_first_bad_commit_is_named_unless_those_just_before_it_cannot_be_tried(data, count):
    bad = data.draw(st.integers(0, count - 1))
    broken, tried = data.draw(st.sets(st.integers(0, count - 1))) - {count - 1}, []

    def look(index):
        tried.append(index)
        return "broken" if index in broken else "bad" if index >= bad else "good"

    suspects = first_bad(count, look)
    assert bad in suspects
    assert set(suspects[:-1]) <= broken
    assert len(tried) == len(set(tried))
    assert broken or len(tried) <= (count - 1).bit_length()


@pytest.mark.parametrize(
    ("speedup", "noise", "finding"),
    [(1, 0.002, "good"), (0.8, 0.05, "bad"), (0.97, 0.002, "bad"), (0.93, 0.3, "unclear")],
)
def test_a_commit_is_judged_against_base_and_against_head(speedup, noise, finding):
    speedups = speedup * np.exp(noise * np.array([1, -1, 0.5, -0.5, 0, 0]))
    assert (
        judge_speed(
            paired_estimate(speedups, confidence=CONFIDENCE), at_head=0.8, max_slowdown=0.01
        )
        == finding
    )


@pytest.mark.parametrize(("noise", "finding", "looks"), [(0.1, "bad", 2), (0.9, "unclear", 3)])
def test_an_unclear_comparison_is_repeated_and_never_guessed(noise, finding, looks):
    record = model_record({"chat": 0.85 * np.exp(noise * np.array([1, -1, 1, -1]))})
    symptom = Symptom(
        "owner/model", Work(["chat"], (), StopRule(sessions=4), quick=True), 0.01, ["chat"], 0.85
    )
    step = try_commit(COMMIT, symptom, lambda commit, work: record)
    assert (step.finding, step.looks) == (finding, looks)
