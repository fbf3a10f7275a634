import json

import numpy as np
import pytest

from mlx_referee.contest.tracks.draft.golden import first_overlap
from mlx_referee.errors import UsageError
from mlx_referee.formats.conversations import read_conversations
from mlx_referee.stats import PairSums, totals_estimate

ASKED = [{"role": "user", "content": "Why?\nReally"}]
LONG = tuple(range(100, 140))


@pytest.mark.parametrize(
    "content",
    [
        json.dumps({"messages": ASKED}).encode(),
        json.dumps([{"Prompt": "Why? \r\nReally"}], indent=2).encode("utf-16"),
        b'\xef\xbb\xbf\r\n{"conversations": [{"from": "Human", "value": "Why?\\nReally"}, {"from": "gpt", "value": "So."}]}\r\n\r\n',
    ],
)
def test_each_way_of_saving_a_conversation_reads_the_same(tmp_path, content):
    (file := tmp_path / "talk.jsonl").write_bytes(content)
    assert read_conversations([file]) == read_conversations([tmp_path]) == {"c1": json.dumps(ASKED)}


@pytest.mark.parametrize(
    "row",
    [
        {"text": "secret"},
        {"messages": [{"role": "tool", "content": "secret"}, *ASKED]},
        {"prompt": " "},
    ],
)
def test_a_bad_conversation_is_named_by_its_line_and_never_quoted(tmp_path, row):
    (file := tmp_path / "talk.jsonl").write_text(
        f"{json.dumps({'messages': ASKED})}\n{json.dumps(row)}"
    )
    with pytest.raises(UsageError, match="line 2: needs a user's message") as raised:
        read_conversations([file])
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("cases", "found"),
    [
        ([((1, 2), (3,)), ((1, 4), (3,))], None),
        ([((1, 2), (3,)), ((1, 2), (3,))], (1, 0)),
        ([((1, 2), (3, 4)), ((1, 2, 3), (4,))], (1, 0)),
        ([((1,), LONG), ((2, *LONG), (5,))], (1, 0)),
        ([((1, *LONG), LONG), ((2, *LONG), (5,))], None),
    ],
    ids=["a shared start", "a duplicate", "a later turn", "a quoted answer", "a shared document"],
)
def test_overlap(cases, found):
    assert first_overlap(cases) == found


def test_the_interval_over_conversations_covers_the_true_tau():
    random, hits = np.random.default_rng(7), 0
    for _ in range(1000):
        steps = random.integers(20, 100, 30)
        tokens = (steps * random.uniform(1, 4, 30)).round().astype(int)
        low, high = totals_estimate(PairSums.of(tokens.tolist(), steps.tolist())).ci95
        hits += low <= 2.5 <= high
    assert 930 <= hits <= 970
