import json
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


def test_a_released_challenge_keeps_its_tolerance_and_is_told_how_to_upgrade(released):
    released.use("faster", "baseline")
    released.on_step("logits = logits + 0.004 * (mx.arange(512) % 2)")  # twice a budget's floor
    result = released.run(expect=0)
    assert "`referee upgrade`" in result.stderr
    fidelity = result.score["metrics"]["fidelity"]
    assert (fidelity["rule"], fidelity["allowed_error"], fidelity["loosened"]) == (
        "tolerance",
        0.01,
        False,
    )
    assert fidelity["lengths_checked"] >= 6


def test_a_run_says_when_a_gpus_golden_has_loosened_a_cpus_tolerance(released):
    released.use("faster", "baseline")
    golden = released.path / "public/golden.json"
    golden.write_text(json.dumps(json.loads(golden.read_text()) | {"device": "metal"}))
    assert "A GPU made the golden" in released.run(expect=0).stdout
    comment = referee("comment", released.path, "--from", released.path / "results", expect=0)
    assert "A GPU made the golden" in comment.stdout


def test_a_budget_refuses_a_golden_that_is_no_reference(released):
    rules = released.path / "challenge.toml"
    rules.write_text(rules.read_text().replace("schema_version = 1", "schema_version = 2"))
    assert "made in float32" in released.run(expect=2).stderr


SIXTEEN_BITS = """
def load(weights, context, honest=load):
    runtime = honest(weights, context)
    step = runtime.step
    runtime.step = lambda tokens: step(tokens).astype(mx.float32 if {wide} else mx.bfloat16)
    return runtime
"""


def test_the_reference_is_the_baseline_in_float32_and_the_budget_follows_its_rounding(challenge):
    challenge.append(SIXTEEN_BITS.format(wide=False), "baseline/runtime.py")
    assert "context.float32" in referee("golden", challenge.path, expect=2).stderr
    challenge.use("faster", "baseline")
    challenge.append(SIXTEEN_BITS.format(wide="context.float32"), "baseline/runtime.py")
    referee("golden", challenge.path, expect=0)
    challenge.append(SIXTEEN_BITS.format(wide=False))
    fidelity = challenge.run(expect=0).score["metrics"]["fidelity"]
    assert 0.005 < fidelity["baseline_error"] == fidelity["error"] < fidelity["allowed_error"]
