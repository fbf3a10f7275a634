from itertools import cycle
from types import SimpleNamespace

import pytest

from mlx_referee.compare.recall import failed_recall, recall_request
from mlx_referee.completions import Ending, Piece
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
    check = failed_recall("deep", {"baseline": reply(*base), "candidate": reply(*head)})
    assert (check is not None) == fails
