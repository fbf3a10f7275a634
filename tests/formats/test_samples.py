"""Files as each release wrote them. They are never edited, and must open in every later one."""

import json
from pathlib import Path

import pytest

from mlx_referee.contest.validation.validate import validate
from mlx_referee.formats.documents import encode, read_document
from mlx_referee.formats.parsing import read_data
from mlx_referee.formats.public import kind_of
from mlx_referee.formats.schemas import DOCUMENTS
from mlx_referee.formats.versions import latest

SAMPLES = Path(__file__).parent / "samples"
RUNS = sorted(path.parent for path in SAMPLES.glob("*/*/score.json"))


def holds(whole, part):
    if isinstance(part, dict):
        return all(holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@pytest.mark.parametrize("kind", DOCUMENTS, ids=lambda kind: kind.SCHEMA)
def test_each_version_of_a_format_has_a_sample_that_opens_whole(kind):
    paths = [
        *SAMPLES.glob(f"*/{kind.SCHEMA}.*"),
        *(p for run in RUNS for p in run.iterdir() if kind_of(p.name) is kind),
    ]
    stored = {read_data(path, kind.MAX_BYTES).get("schema_version", 1) for path in paths}
    assert stored == set(range(1, latest(kind.SCHEMA) + 1))
    for path in paths:
        written_back = json.loads(encode(read_document(kind, path)))
        assert holds(written_back, read_data(path, kind.MAX_BYTES))


@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run.parent.name}/{run.name}")
def test_a_stored_run_is_still_valid(run):
    assert validate(run).faults == []
