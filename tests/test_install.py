"""The package as a user gets it: installed outside the checkout, on the real model."""

import shutil
import subprocess
import sys

import pytest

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


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_referee_scores_the_real_model_on_the_fast_blas(clone, tmp_path, source):
    run(sys.executable, "-m", "venv", tmp_path / "env")
    pip, requirement = tmp_path / "env/bin/pip", f"git+{clone.as_uri()}"
    if source == "wheel":
        run(pip, "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, clone)
        (requirement,) = tmp_path.glob("*.whl")
    run(pip, "install", "--quiet", requirement)
    shutil.rmtree(clone)

    installed = {"command": [tmp_path / "env/bin/referee"], "cwd": tmp_path}
    referee("init", "contest", expect=0, **installed)
    assert (tmp_path / "contest/.github/referee/actions/setup/action.yml").exists()
    challenge = ChallengeFolder(tmp_path / "contest")
    challenge.set(
        worker={"threads": 1},
        quick={"sessions": 2, "decode_tokens": 8, "max_questions": 2},
        score={"decode_floor": 0, "prefill_floor": 0},
    )
    flags = ["--submission", SUBMISSIONS / "faster"] if source == "wheel" else []
    score = challenge.run(*flags, expect=0, **installed).score
    assert score["score"] > 0
    assert score["machine"]["blas_tuned"]
    assert score["metrics"]["checked_steps"] == 3 * 8
    assert score["metrics"]["gpqa_ttft_pass_count"] == 2
