import shutil
from pathlib import Path

import pytest

from mlx_referee.formats.challenge import read_challenge
from mlx_referee.formats.golden import read_golden
from support.challenges import ROOT, ChallengeFolder, referee

pytestmark = pytest.mark.usefixtures("_official")


@pytest.fixture
def released(tmp_path):
    root = Path(shutil.copytree(ROOT / "tests/releases/1", tmp_path / "contest"))
    folder = ChallengeFolder(root / "speed")
    folder.store = root / "store"
    folder.use("faster")
    return folder


def test_one_command_moves_a_released_challenge_and_its_bundle_to_the_budget(released):
    before = read_golden(released.path / "public/golden.json")
    assert "--private" in referee("upgrade", released.path, expect=2).stderr
    referee("upgrade", released.path, "--private", released.store, expect=0)
    after = read_golden(released.path / "public/golden.json")
    assert [case.tokens for case in after.cases] == [case.tokens for case in before.cases]
    assert read_challenge(released.path).fidelity.rule == "budget"
    again = referee("upgrade", released.path, "--private", released.store, expect=0)
    assert "already" in again.stderr

    released.use("faster", "baseline")  # the same model, and quicker to start
    result = released.run("--private", released.store, quick=False, expect=0)
    assert result.score["metrics"]["fidelity"]["rule"] == "budget"
    assert "referee upgrade" not in result.text


@pytest.mark.parametrize("command", ["run", "check", "calibrate", "mutants"])
def test_nothing_is_judged_by_a_tolerance(released, command):
    refusal = referee(command, released.path, expect=2).stderr
    assert "fixed tolerance" in refusal
    assert "`referee upgrade" in refusal
    assert not (released.path / "results/score.json").exists()


def test_nothing_is_judged_by_a_golden_without_sketches(released):
    rules = released.path / "challenge.toml"
    rules.write_text(rules.read_text().replace("schema_version = 1", "schema_version = 2"))
    refusal = released.run(expect=2).stderr
    assert "no sketches" in refusal
    assert "`referee upgrade" in refusal


def test_a_baseline_that_ignores_float32_is_not_upgraded_and_nothing_changes(released):
    released.use("faster", "baseline")
    released.on_step("logits = logits.astype(mx.bfloat16)", "baseline")
    files = [path for path in released.path.parent.rglob("*") if path.is_file()]
    before = {path: path.read_bytes() for path in files}
    refusal = referee("upgrade", released.path, "--private", released.store, expect=2).stderr
    assert "if context.float32:" in refusal
    assert before == {path: path.read_bytes() for path in files}
