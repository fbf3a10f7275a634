"""`--out` replaces an earlier run's files, and nothing else."""

import os
import shutil
from pathlib import Path

import pytest

from mlx_referee.errors import UsageError
from mlx_referee.formats.public import check_destination, export

SAMPLES = Path(__file__).parent / "samples"
OLD = SAMPLES / "1/official"
NEW = SAMPLES / "1/quick"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("score.json", lambda path: path.write_text('{"score": 0.93, "model": "mine"}')),
        ("manifest.json", lambda path: path.write_bytes(b"\xff not JSON")),
        ("session-001.json", lambda path: path.write_text("")),
        ("setup.json", lambda path: path.write_text('{"schema_version": 99}')),
        ("judge.json", lambda path: path.symlink_to(OLD / "judge.json")),
        ("review.json", os.mkfifo),
        (".thesis.partial", lambda path: path.write_text("mine")),
        (".thesis.0123abcd.partial", lambda path: path.write_text("mine")),
    ],
)
def test_a_file_that_only_has_one_of_our_names_is_refused(tmp_path, name, make):
    make(tmp_path / name)
    with pytest.raises(UsageError, match=f"holds '{name}', which is not an earlier run's file"):
        check_destination(tmp_path)


def test_an_earlier_run_is_replaced_even_if_it_was_cut_short(tmp_path):
    out = shutil.copytree(OLD, tmp_path / "out")
    (out / "score.json").rename(out / ".score.json.0123abcd.partial")
    check_destination(out)
    export(NEW, out)
    assert contents(out) == contents(NEW)


def test_a_file_that_comes_during_the_run_is_kept(tmp_path):
    (tmp_path / "review.json").write_text("mine")
    export(NEW, tmp_path)
    assert contents(tmp_path) == contents(NEW) | {"review.json": b"mine"}
    (tmp_path / "score.json").write_text("mine too")
    with pytest.raises(UsageError, match="not an earlier run's file"):
        export(NEW, tmp_path)
    assert (tmp_path / "score.json").read_text() == "mine too"
