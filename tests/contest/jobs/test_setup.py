import json
import sys

import pytest


def test_a_mistake_in_the_challenge_exits_2_without_a_traceback(challenge):
    challenge.set(limits={"memory_gib": 4})
    stderr = challenge.run(expect=2).stderr
    assert 'challenge.toml: limits.memory_gib: unknown key. Did you mean "memory_gb"?' in stderr
    assert "Traceback" not in stderr


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"workload": {"prompt_tokens": 41}}, "has 40 tokens, but workload.prompt_tokens is 41"),
        ({"preview": {"decode_tokens": 99}}, "the longest has 24 steps"),
    ],
)
def test_a_stale_golden_is_the_organisers_mistake(challenge, tables, message):
    challenge.set(**tables)
    stderr = challenge.run(expect=2).stderr
    assert message in stderr
    assert "Remake it with `referee golden`" in stderr


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda golden: golden.update(model_sha256="0" * 64), "belongs to another model"),
        (lambda golden: golden["cases"][0]["steps"][1].update(fed=512), "beyond the model's vocab"),
    ],
)
def test_a_golden_for_another_model_is_refused(challenge, spoil, message):
    golden = json.loads((path := challenge.path / "public/golden.json").read_text())
    spoil(golden)
    path.write_text(json.dumps(golden))
    assert message in challenge.run(expect=2).stderr


def test_a_link_in_a_submission_is_refused(challenge):
    (challenge.path / "submission/answers.json").symlink_to(challenge.path / "public/golden.json")
    failure = challenge.run(expect=1).failure
    assert (failure["code"], failure["job"]) == ("submission_invalid", "setup")
    assert "'answers.json' is a symbolic link" in failure["detail"]


def test_a_mistyped_submission_path_is_bad_usage(challenge):
    assert "is not a folder" in challenge.run("--submission", "nowhere", expect=2).stderr


@pytest.mark.skipif(sys.platform != "linux", reason="Linux's BLAS and sandboxes")
class TestOnLinux:
    def test_the_slow_blas_is_a_loud_warning(self, challenge):
        result = challenge.run(expect=0, env={"MLX_REFEREE_BLAS": "reference"})
        assert "WARNING: MLX is on its reference BLAS" in result.stderr
        assert result.score["machine"]["blas_tuned"] is False

    def test_with_no_sandbox_the_run_is_incomplete(self, challenge, tmp_path):
        env = {"MLX_REFEREE_SANDBOX": "bubblewrap", "PATH": str(tmp_path)}
        assert challenge.run(expect=3, env=env).failure["code"] == "no_sandbox"
