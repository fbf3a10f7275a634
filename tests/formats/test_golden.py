import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_referee.errors import UsageError
from mlx_referee.formats.documents import encode, to_document
from mlx_referee.formats.golden import Golden, read_golden
from mlx_referee.formats.parsing import parse_json
from mlx_referee.storage.bundled import EXAMPLES

SHIPPED = EXAMPLES / "dense/public/golden.json"


def test_a_golden_survives_a_round_trip():
    assert encode(read_golden(SHIPPED)) == SHIPPED.read_bytes()


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("expected", 1, "steps[3].expected: must be the first of top_ids."),
        ("fed", -1, "steps[3].fed: must be at least 0, but is -1."),
        ("top_logits", [*range(8)], "steps[3].top_logits: must run from largest to smallest."),
        ("top_ids", [1], "steps[3].top_ids: needs at least 8 entries, but is a list of 1."),
        ("expectd", 1, 'steps[3].expectd: unknown key. Did you mean "expected"?'),
    ],
)
def test_a_mistake_names_the_file_and_the_key(tmp_path, key, value, message):
    golden = json.loads(SHIPPED.read_text())
    golden["cases"][1]["steps"][3][key] = value
    path = tmp_path / "golden.json"
    path.write_text(json.dumps(golden))
    with pytest.raises(UsageError) as raised:
        read_golden(path)
    assert f"{path}: cases[1].{message}" in str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 1, "cases": []}', "referee golden --upgrade"),
        ('{"cases": [', "line 1, column 12: is not valid JSON"),
        ('{"a": 1, "a": 2}', "same key twice"),
        ('{"a": NaN}', "not finite"),
        ('{"a": 1e999}', "not finite"),
        ('{"\\ud800": 1}', "surrogate"),
        ("[" * 20 + "]" * 20, "nesting"),
        ("[" * 100_000, "nested too deeply"),
        ("9" * 10_000, "endless number"),
        ("[]", "top level: must be a table of keys"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_is_no_golden_is_explained(tmp_path, text, message):
    path = tmp_path / "golden.json"
    path.write_text(text)
    with pytest.raises(UsageError, match=message):
        read_golden(path)


KEYS = st.sampled_from(["schema_version", "cases", "name", "steps", "device", "x"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner),
    max_leaves=12,
)


@given(VALUES)
def test_arbitrary_json_is_refused_in_words(value):
    with pytest.raises(UsageError, match=r"^file: "):
        to_document(Golden, parse_json(json.dumps(value), "file"), "file")
