import dataclasses
import json
import shutil

import pytest
from msgspec.structs import replace

from mlx_referee.contest.decide import failure_of
from mlx_referee.contest.jobs.folder import open_run_folder
from mlx_referee.contest.validation.validate import validate
from mlx_referee.errors import Code
from mlx_referee.formats.documents import document_digest
from mlx_referee.formats.identity import Shard, ToolchainVersion, shard_of
from support.challenges import read_public, referee
from support.records import MACHINE, run_with

# Each machine has its own offset, and almost no noise within it.
SPEEDUPS = [(offset + n / 1e4,) * 2 for n in range(4) for offset in (1.00, 1.04, 1.08)]


@pytest.fixture
def shard(tmp_path):
    def write(index, attempt=1, speedups=SPEEDUPS, failure=None, digests=None, rules=None, **setup):
        challenge, records = run_with(speedups, **rules or {})
        machine = replace(MACHINE, processor=f"machine {index}")
        known = {"challenge": document_digest(challenge), "bundle": None, **(digests or {})}
        shared = {"machine": machine, "digests": replace(records.setup.digests, **known)}
        part = Shard(index=index, count=3, run_attempt=attempt)
        records = dataclasses.replace(
            records, setup=replace(records.setup, shard=part, **shared, **setup)
        )
        documents = [
            *records.jobs.values(),
            *(
                replace(s, shard=index, **shared)
                for s in records.sessions
                if shard_of(s.index, 3) == index
            ),
        ]
        if failure:
            documents = [
                *documents[:2],
                replace(records.benchmark, failure=failure_of(failure, "benchmark")),
            ]
        with open_run_folder(None) as folder:
            folder.reset()
            folder.checkpoint(*documents)
            target = (
                tmp_path / "shards" / f"{index}-{attempt}-{len(list(tmp_path.glob('shards/*')))}"
            )
            target.parent.mkdir(exist_ok=True)
            return shutil.copytree(folder.public, target)

    return write


@pytest.fixture
def merge(tmp_path):
    def run(expect):
        result = referee("merge", tmp_path / "shards", "--out", tmp_path / "out", expect=expect)
        if expect == 2:
            assert not (tmp_path / "out").exists()
            return result.stderr
        assert validate(tmp_path / "out").faults == []
        return read_public(tmp_path / "out")["score.json"]

    return run


def test_the_interval_is_over_machines_and_not_over_their_sessions(shard, merge):
    alone = json.loads((shard(1) / "score.json").read_text())
    assert (alone["score"], alone["failure"]["code"]) == (None, "awaiting_merge")
    shard(2), shard(3)
    score = merge(expect=0)
    assert (score["estimates"]["sessions"], score["estimates"]["machines"]) == (12, 3)
    assert score["score"] == pytest.approx((1.04 * 1.08) ** (1 / 3), rel=1e-3)
    assert score["score_ci95"] == pytest.approx([0.945, 1.144], abs=2e-3)
    assert score["change"] == "unclear"


@pytest.mark.parametrize("missing", [1, 3])
def test_a_missing_shard_is_incomplete(shard, merge, missing):
    for index in {1, 2, 3} - {missing}:
        shard(index)
    assert merge(expect=3)["failure"]["code"] == "missing_shard"


def test_a_hard_failure_in_one_shard_fails_the_run_whatever_else_happens(shard, merge):
    shard(1, failure=Code.BASELINE_FAILED), shard(3, failure=Code.WRONG_TOKEN), shard(3, attempt=2)
    assert merge(expect=1)["failure"]["code"] == "wrong_token"


def test_the_first_complete_attempt_stands(shard, merge):
    shard(1), shard(2, failure=Code.INTERRUPTED), shard(3)
    assert merge(expect=3)["failure"]["code"] == "interrupted"
    shard(2, attempt=3, speedups=[(2, 2)] * 12), shard(2, attempt=2)
    assert merge(expect=0)["score"] == pytest.approx(1.04, abs=0.01)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"index": 1}, "are both shard 1"),
        ({"digests": {"submission": "b" * 64}}, "differ in their submission"),
        ({"digests": {"golden": "b" * 64}}, "differ in their golden"),
        ({"rules": {"decode_floor": 0.5}}, "differ in their challenge"),
        ({"runner": "another"}, "differ in their runner label"),
        ({"toolchains": (ToolchainVersion(name="cc", version="1.0"),)}, "in their toolchains"),
        ({"rounds": 2}, "differ in their number of sessions"),
    ],
)
def test_shards_that_are_not_of_one_run_are_refused(shard, merge, change, fault):
    shard(1), shard(**{"index": 2, **change})
    assert fault in merge(expect=2)


def test_a_shard_that_was_edited_is_refused(shard, merge):
    (shard(1) / "session-003.json").unlink()
    assert "is not valid" in merge(expect=2)


@pytest.mark.parametrize("text", ["0/2", "3/2", "2", "1/x", "1/3"])
def test_a_shard_must_be_one_of_the_runs(challenge, text):
    assert "--shard" in challenge.run("--shard", text, expect=2).stderr
