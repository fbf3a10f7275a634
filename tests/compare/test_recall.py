from itertools import cycle
from types import SimpleNamespace

import pytest

from mlx_referee.compare.recall import judge_recall, recall_request, with_recall
from mlx_referee.completions import Ending, Piece
from mlx_referee.formats.comparison import Check
from mlx_referee.measure.drivers.completions.client import Reply

DRAWER = SimpleNamespace(
    passage=lambda length: [1] * length, unrelated_tokens=lambda count: list(range(10, 10 + count))
)
REQUEST = recall_request(DRAWER, 4096)


def reply(*logprobs):
    pairs = zip(REQUEST.script, cycle(logprobs), strict=False)
    pieces = [Piece(0, token, logprob=logprob) for token, logprob in pairs]
    return Reply(REQUEST, pieces, Ending(request=0, reason="length"))


def test_the_list_is_only_at_the_start_and_the_request_has_the_timed_length():
    assert len(REQUEST.tokens) + REQUEST.max_tokens == 4096
    assert all(token in REQUEST.tokens[:100] for token in REQUEST.script)
    assert not set(REQUEST.script) & set(REQUEST.tokens[100:])


@pytest.mark.parametrize(
    ("base", "head", "fails"),
    [([-0.1], [-11], True), ([-11], [-0.1], False), ([-0.1], [-0.4, -0.1, -0.2, -5], False)],
)
def test_only_a_head_that_recalls_far_less_fails(base, head, fails):
    check = judge_recall("deep", {"baseline": reply(*base), "candidate": reply(*head)})
    assert check.outcome == ("failed" if fails else "passed")


def test_a_list_that_a_side_could_not_read_is_skipped_and_not_passed():
    check = judge_recall("deep", {"baseline": reply(None), "candidate": reply(None)})
    assert check.outcome == "skipped"


@pytest.mark.parametrize(
    ("of_the_text", "of_the_recall", "outcome"),
    [
        ("passed", "skipped", "skipped"),
        ("skipped", "passed", "skipped"),
        ("failed", "skipped", "failed"),
        ("skipped", "failed", "failed"),
    ],
)
def test_a_scenario_gets_the_worse_of_its_outcomes(of_the_text, of_the_recall, outcome):
    checks = [Check(name="chat", outcome="passed"), Check(name="deep", outcome=of_the_text)]
    joined = with_recall(checks, Check(name="deep", outcome=of_the_recall))
    assert [check.outcome for check in joined] == ["passed", outcome]
