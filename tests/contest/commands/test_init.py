import filecmp

import pytest

from mlx_referee.formats.challenge import read_challenge
from mlx_referee.formats.golden import read_golden
from support import tiny
from support.challenges import git, referee


def test_init_writes_a_whole_challenge_named_after_its_folder(tmp_path):
    referee("init", folder := tmp_path / "My contest!", expect=0)
    assert read_challenge(folder).name == "My-contest"
    assert len(read_golden(folder / "public/golden.json").cases) == 4
    assert "## Rules" in (folder / "README.md").read_text()
    files = ["runtime.py", "transform.py"]
    assert filecmp.cmpfiles(folder / "baseline", folder / "submission", files)[0] == files


def test_init_never_overwrites(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    assert "README.md exists" in referee("init", tmp_path, expect=0).stderr
    assert (tmp_path / "README.md").read_text() == "mine"
    (tmp_path / "submission/runtime.py").write_text("mine")
    assert "never overwrites" in referee("init", tmp_path, expect=2).stderr
    assert (tmp_path / "submission/runtime.py").read_text() == "mine"


@pytest.mark.slow
def test_a_local_model_is_pinned_and_its_context_sets_the_lengths(tmp_path):
    tiny.write_model(tmp_path / "model", context=96)
    referee("init", tmp_path, "--model", tmp_path / "model", expect=0)
    challenge, golden = read_challenge(tmp_path), read_golden(tmp_path / "public/golden.json")
    assert (challenge.model.path, challenge.model.sha256) == ("model", golden.model_sha256)
    assert (challenge.workload.prompt_tokens, challenge.max_tokens) == (64, 96)
    assert not (tmp_path / "public/questions.json").exists()


@pytest.mark.slow
def test_a_model_that_mlx_lm_cannot_load_leaves_nothing_behind(tmp_path):
    model = tiny.write_model(tmp_path / "model")
    (config := model / "config.json").write_text(config.read_text().replace("llama", "unheard_of"))
    assert "unheard_of" in referee("init", tmp_path / "new", "--model", model, expect=2).stderr
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--revision", "abc"], "--revision needs --model"),
        (["--model", "./no/such/folder"], "neither a folder nor"),
        (["--model", "."], "has no config.json"),
    ],
)
def test_bad_model_options_are_explained(tmp_path, flags, message):
    assert message in referee("init", "new", *flags, expect=2, cwd=tmp_path).stderr


def test_init_warns_where_github_would_not_see_the_workflows(tmp_path):
    git(tmp_path, "init", "--quiet")
    assert "--repository" in referee("init", tmp_path / "sub", expect=0).stderr
    assert referee("init", tmp_path, expect=0).stderr == ""
