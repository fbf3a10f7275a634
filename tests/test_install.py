"""The package as a user gets it: installed outside the checkout, on the real model."""

import shutil
import subprocess
import sys

import pytest

from mlx_referee.storage.trees import folder_digest
from support import tiny_moe
from support.challenges import ROOT, SUBMISSIONS, ChallengeFolder, commit_all, referee

pytestmark = [pytest.mark.install, pytest.mark.real_model]


def run(*command, cwd=None):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def clone(tmp_path):
    """The working tree, uncommitted changes included, as a repository of its own."""
    folder = tmp_path / "clone"
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    commit_all(folder)
    return folder


def test_every_example_runs_from_a_wheel_and_from_a_git_url(clone, tmp_path, tiny_model, official):
    run(sys.executable, "-m", "venv", tmp_path / "env")
    pip, installed = (
        tmp_path / "env/bin/pip",
        {"command": [tmp_path / "env/bin/referee"], "cwd": tmp_path},
    )
    run(pip, "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, clone)
    run(pip, "install", "--quiet", "--no-compile", *tmp_path.glob("*.whl"))
    (package,) = tmp_path.glob("env/lib/*/site-packages/mlx_referee")
    from_the_wheel = folder_digest(package)
    run(pip, "install", "--quiet", "--no-deps", "--force-reinstall", f"git+{clone.as_uri()}")
    assert folder_digest(package) == from_the_wheel  # so what follows holds for both
    shutil.rmtree(clone)
    floors = {"decode_floor": 0, "prefill_floor": 0}

    referee("init", "dense", expect=0, **installed)
    assert (tmp_path / "dense/.github/referee/actions/setup/action.yml").exists()
    dense = ChallengeFolder(tmp_path / "dense")
    dense.set(quick={"sessions": 2, "decode_tokens": 8, "max_questions": 2}, score=floors)
    dense.set(workload={"question_tokens": 300})
    score = dense.run("--submission", SUBMISSIONS / "faster", expect=0, **installed).score
    assert score["machine"]["blas_tuned"]
    assert score["metrics"]["checked_steps"] == 3 * 8
    assert score["metrics"]["gpqa_ttft_pass_count"] == 2

    moe_model = tiny_moe.write_model(tmp_path / "tiny-moe", tiny_model)
    for name, model in (("draft", tiny_model), ("moe", moe_model)):
        referee("init", name, "--example", name, "--model", model, expect=0, **installed)
        example = ChallengeFolder(tmp_path / name)
        example.set(quick={"sessions": 2, "decode_tokens": 4}, score=floors)
        example.run(expect=0, **installed)

    referee(
        "init", "generate", "--example", "generate", "--model", tiny_model, expect=0, **installed
    )
    assert "tokens differ" in referee("check", "generate", expect=0, **installed).text

    official.run("--private", official.store, quick=False, expect=0, **installed)
    results = official.path / "results"
    comment = referee("comment", official.path, "--from", results, expect=0, **installed)
    assert "official result" in comment.stdout
    assert "**Passed, with a score of" in comment.stdout
    flags = ["--data", tmp_path / "board", "--from", results, "--author", "author-1"]
    referee("board", "add", official.path, *flags, expect=0, **installed)
    assert "author-1" in (tmp_path / "board/contest/index.html").read_text()
