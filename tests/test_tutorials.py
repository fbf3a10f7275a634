"""The tutorials and the examples, from a wheel, as a user who is not root.

A tutorial's `sh` blocks run in order, and `<!-- prints: WORDS -->` after one says what its output
must contain. They run on the tiny model, with few sessions and no verdict that a busy machine could
change. With TUTORIALS=real they run exactly as written, on the real model.
"""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from mlx_referee.contest.commands.settings import update_settings
from mlx_referee.formats.challenge import read_challenge
from mlx_referee.storage.trees import folder_digest
from support import tiny_moe
from support.challenges import ROOT, SUBMISSIONS, ChallengeFolder, tool
from support.newcomer import Newcomer, installed_from_a_wheel, pip
from support.servers import write_plain_writer

pytestmark = [pytest.mark.install, pytest.mark.slow, pytest.mark.xdist_group("installation")]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
AS_WRITTEN = os.environ.get("TUTORIALS") == "real"
PAGES = sorted((ROOT / "docs/tutorials").glob("*.md"))


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    with installed_from_a_wheel(tmp_path_factory.mktemp("clone")) as installation:
        yield installation


@pytest.fixture
def newcomer(installation):
    return Newcomer(installation)


def steps_of(page):
    """Return each `sh` block, with the words that it must print."""
    _, *parts = re.split(r"(?ms)^```sh\n(.*?)^```$", page.read_text())
    promises = [re.findall(r"<!-- prints: (.*?) -->", prose) for prose in parts[1::2]]
    return list(zip(parts[::2], promises, strict=True))


def on_model(script, model):
    script = re.sub(r"(?m)^referee init (?!.*--model)", f"referee init --model {MODEL} ", script)
    script = re.sub(r"--max-kl \S+", "--max-kl 5", script)  # random weights lose far more
    return script.replace(MODEL, str(model)).replace(LARGER_MODEL, str(model))


def make_short_and_lenient(folder):
    scenarios = read_challenge(folder).scenario
    if scenarios:
        update_settings(folder, scenario=[{"floor": 0, "output_tokens": 4}] * len(scenarios))
    else:
        update_settings(folder, score={"decode_floor": 0, "prefill_floor": 0})
    ChallengeFolder(folder).set(
        score={"max_half_width": 1e18, "plausible_up_to": 1e6},
        official={"sessions": 2},
        quick={"sessions": 2, "decode_tokens": 4},
    )


def give_a_server_and_a_model(newcomer, tmp_path):
    """The user may be unable to enter the folder of the tools, so links to those go in their home."""
    prefix = Path(tool("llama-server")).resolve().parents[1]
    is_on_one_disk = prefix.stat().st_dev == newcomer.home.stat().st_dev
    for folder in ("bin", "lib"):
        shutil.copytree(
            prefix / folder,
            newcomer.home / "tools" / folder,
            symlinks=True,
            ignore=shutil.ignore_patterns("rustlib"),
            copy_function=os.link if is_on_one_disk else shutil.copy,
        )
    write_plain_writer(tmp_path / "models")
    models = newcomer.receive(tmp_path / "models")
    newcomer.shell(f"PATH=$PATH:$HOME/tools/bin; cp {models}/f32.gguf model.gguf")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_tutorial_works_as_written(page, newcomer, tiny_model, tmp_path):
    steps, model = steps_of(page), newcomer.receive(tiny_model)
    assert any(promises for _, promises in steps), "the page promises no output"
    assert newcomer.run("id", "-u").strip() != "0"
    if page.stem == "compare-servers":
        give_a_server_and_a_model(newcomer, tmp_path)
    for script, promises in steps:
        output = newcomer.shell(script if AS_WRITTEN else on_model(script, model))
        print(script, output, sep="\n")
        assert [words for words in promises if words not in " ".join(output.split())] == []
        if not AS_WRITTEN:
            for rules in newcomer.home.glob("*/challenge.toml"):
                make_short_and_lenient(rules.parent)


def test_a_git_url_installs_the_same_files_as_the_wheel(installation, tmp_path):
    pip("install", "--no-deps", "--target", tmp_path, f"git+{installation.clone.as_uri()}")
    assert folder_digest(tmp_path / "mlx_referee") == folder_digest(installation.package)
    assert (tmp_path / "bin/referee").exists()


@pytest.mark.real_model
def test_the_shipped_golden_and_questions_fit_the_real_model(newcomer):
    newcomer.run("referee", "init", "dense")
    assert (newcomer.home / "dense/.github/referee/action.yml").exists()
    ChallengeFolder(newcomer.home / "dense").set(
        quick={"decode_tokens": 8, "max_questions": 2}, workload={"question_tokens": 300}
    )
    entry = newcomer.receive(SUBMISSIONS / "faster")
    print(newcomer.run("referee", "check", "dense", "--submission", entry))


@pytest.mark.parametrize("example", ["draft", "moe"])
def test_an_example_runs_on_the_tuned_blas(example, newcomer, tiny_model, tmp_path):
    model = tiny_moe.write_model(tmp_path / "moe", tiny_model) if example == "moe" else tiny_model
    model = newcomer.receive(model)
    newcomer.run("referee", "init", example, "--example", example, "--model", model)
    if example != "draft":  # which has no sessions and no floors
        make_short_and_lenient(newcomer.home / example)
    newcomer.run("referee", "run", example, "--quick")
    score = json.loads((newcomer.home / example / "results/score.json").read_text())
    assert (score["status"], score["machine"]["blas_tuned"]) == ("passed", True)
