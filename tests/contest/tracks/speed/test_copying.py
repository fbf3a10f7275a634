from mlx_referee.contest.tracks.speed.copying import copied_share, degeneracy_warning
from mlx_referee.formats.golden import Case, GoldenStep, read_golden
from mlx_referee.storage.bundled import EXAMPLES


def case_of(prompt, continuation):
    steps = [
        GoldenStep(expected=token, fed=token, top_ids=(), top_logits=()) for token in continuation
    ]
    return Case(name="case", prompt_tokens=tuple(prompt), steps=tuple(steps))


def test_a_continuation_that_loops_or_repeats_the_prompt_is_degenerate():
    assert "predicts 98%" in degeneracy_warning(case_of(range(100, 200), [1, 2] * 128))
    assert "predicts 98%" in degeneracy_warning(case_of(range(200), range(100)))
    assert degeneracy_warning(case_of(range(100), range(100, 200))) is None


def test_the_shipped_cases_are_far_from_degenerate():
    cases = read_golden(EXAMPLES / "dense/public/golden.json").cases
    full = [case for case in cases if len(case.steps) == 256]
    assert len(full) == 2
    for case in full:
        assert copied_share(case) < 0.1
        assert sum(step.fed == step.expected for step in case.steps) < 128
