import json

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from mlx_referee.contest.tracks.draft.overlaps import first_overlap, without_overlaps
from mlx_referee.errors import UsageError
from mlx_referee.formats.conversations import read_conversations
from mlx_referee.formats.input_warnings import InputWarning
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
    file = tmp_path / "talk.jsonl"
    file.write_bytes(content)
    assert read_conversations([file]) == read_conversations([tmp_path]) == {"c1": json.dumps(ASKED)}


def read(tmp_path, *rows):
    file = tmp_path / "talk.jsonl"
    file.write_text("\n".join(map(json.dumps, rows)))
    return {name: json.loads(text) for name, text in read_conversations([file]).items()}


PARTS = [{"type": "text", "text": "Why?"}, {"Type": " Text", "text": "Really"}]
BRIEF = {"role": "system", "content": "Be brief."}
CALL = [
    {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "look"}}]},
    {"role": "tool", "content": "secret"},
    {"role": "assistant", "content": "So."},
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"question_id": 81, "turns": ["Why?\nReally", "Again."]}, {"81": ASKED}),
        ({"turns": [{"content": "Why?\nReally"}]}, {"c1": ASKED}),
        ({"messages": [{"role": "user", "content": PARTS}]}, {"c1": ASKED}),
        ({"messages": [BRIEF | {"role": "developer"}, *ASKED]}, {"c1": [BRIEF, *ASKED]}),
        ({"system": "Be brief.", "conversations": ASKED}, {"c1": [BRIEF, *ASKED]}),
        ({"messages": [*ASKED, *CALL], "score": float("nan")}, {"c1": ASKED}),
    ],
    ids=[
        "turns",
        "turns as objects",
        "parts",
        "developer",
        "a system key",
        "a tool call in the reply",
    ],
)
def test_public_data_sets_layouts_are_read(tmp_path, row, expected):
    assert read(tmp_path, row) == expected


def test_a_conversation_that_goes_on_after_a_tool_call_is_cut_before_it(tmp_path):
    with pytest.warns(InputWarning, match=r"Cut 1 short.*'tools' \(conversation 1\)"):
        assert read(tmp_path, {"id": "tools", "messages": [*ASKED, *CALL, *ASKED]}) == {
            "tools": ASKED
        }


UNUSABLE = [
    {"text": "secret"},
    {"messages": [{"role": "tool", "content": "secret"}, *ASKED]},
    {"prompt": " "},
    {"prompt": "secret \ud83d"},
    {"messages": [{"role": "user", "content": [*PARTS, {"type": "image_url"}]}]},
    {"id": "tail", "conversations": [{"from": "gpt", "value": "secret"}]},
    {"conversations": []},
]


def test_unusable_and_repeated_rows_are_left_out_with_one_warning_that_quotes_none(tmp_path):
    with pytest.warns(InputWarning) as warnings:
        found = read(
            tmp_path, {"messages": ASKED}, *UNUSABLE, {"messages": ASKED}, {"prompt": "How?"}
        )
    assert list(found) == ["c1", "c10"]
    (warning,) = warnings
    assert str(warning.message).split("talk.jsonl: ")[1].split("\n") == [
        "Left out 8 of 10 conversations.",
        "  No text from a user to start from (7): line 2, line 3, line 4, line 5, line 6, 'tail' (line 7), line 8",
        "  The same as an earlier one (1): line 9",
    ]


def test_a_file_with_no_usable_row_is_refused(tmp_path):
    with pytest.raises(UsageError, match="no row has a user's message"):
        read(tmp_path, *UNUSABLE)


def test_conversations_are_read_from_parquet(tmp_path):
    rows = [{"id": "a", "messages": ASKED, "prompt": None}, {"id": "b", "prompt": "How?"}]
    file = tmp_path / "train.parquet"
    parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    found = {name: json.loads(text) for name, text in read_conversations([file]).items()}
    assert found == {"a": ASKED, "b": [{"role": "user", "content": "How?"}]}


def test_of_conversations_that_overlap_the_public_or_the_first_stays():
    cases = {
        "first": ((1, 2), (3,)),
        "its next turn": ((1, 2, 3, 4), (5,)),
        "and the next": ((1, 2, 3, 4, 5, 6), (7,)),
        "quotes a public reply": ((8, *LONG), (9,)),
        "apart": ((6,), (7,)),
    }
    assert without_overlaps(cases, [((9,), LONG)]) == ["first", "apart"]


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
    random = np.random.default_rng(7)
    hits = 0
    for _ in range(1000):
        steps = random.integers(20, 100, 30)
        tokens = (steps * random.uniform(1, 4, 30)).round().astype(int)
        low, high = totals_estimate(PairSums.of(tokens.tolist(), steps.tolist())).ci95
        hits += low <= 2.5 <= high
    assert 930 <= hits <= 970
