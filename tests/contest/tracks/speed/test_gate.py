import json
import shutil

from support.challenges import SUBMISSIONS, referee
from support.clock import SKIP, SKIPPING


def test_a_local_run_shows_what_the_gate_printed_and_an_official_run_does_not(official):
    official.on_step("if self.held == 41: print('a debugging line')")
    assert "  | a debugging line" in official.run(expect=0).stderr
    assert "debugging" not in official.run("--private", official.store, quick=False, expect=0).text


def test_lengths_that_the_baseline_cannot_do_are_skipped_and_said_to_be(challenge):
    for side in ("baseline", "submission"):
        challenge.on_step("assert self.held < 100", side)
    result = challenge.run(expect=0)
    assert result.score["metrics"]["fidelity"]["lengths_skipped"] == 1
    assert "1 of the lengths were skipped" in result.stderr
    assert "which the baseline could not do" in result.stdout


def test_a_window_that_no_request_crosses_brings_a_warning(challenge, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"sliding_window": 220}))
    rules = challenge.path / "challenge.toml"
    rules.write_text(rules.read_text().replace("\nsha256 =", "\n# ="))
    challenge.set(model={"path": str(model)})
    referee("golden", challenge.path, expect=0)
    assert "sliding window of 220" in referee("check", challenge.path, expect=0).stderr


def test_a_rival_is_not_the_yardstick(official):
    """It is right at every golden step, and wrong only where the baseline has to stand in."""
    official.on_step("if len(tokens) == 16: logits = logits * 0")
    flags = ["--submission", SUBMISSIONS / "faster", "--against", official.path / "submission"]
    assert official.run(*flags, expect=3).failure["code"] == "rival_failed"


def test_a_charge_for_deferred_work_is_shown(challenge):
    challenge.on_step("if self.held == 41: skip(100)")
    challenge.append(SKIP)
    challenge.set(limits={"request_seconds": 1000})
    result = challenge.run(expect=0, command=SKIPPING)
    assert result.score["metrics"]["deferred_prefill_seconds"] > 50
    assert "also counts in each prefill" in result.stdout
