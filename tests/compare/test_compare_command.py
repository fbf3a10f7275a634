"""The whole command, on a library so small that its workers start at once."""

import os
from pathlib import Path

import pytest

from mlx_referee.storage.trees import folder_digest
from support import tiny
from support.challenges import commit_all, git, referee
from support.comparing import DRIFTS, compare, write_engine, write_library

SLEEPS = "import time\nlogits = lambda tokens, sound=logits: time.sleep(0.04) or sound(tokens)"
PROJECT = '[project]\nname = "bigram"\nversion = "1.0"\n'


@pytest.fixture
def run(tmp_path, tiny_model):
    write_library(tmp_path / "base")
    write_library(tmp_path / "head")
    write_engine(tmp_path / "engine")

    def run(*flags, sides=("./base", "./head"), cwd=tmp_path, expect, **options):
        usual = ("--model", tiny_model, "--engine", tmp_path / "engine")
        out = tmp_path / "report"
        return compare(*sides, *usual, *flags, out=out, expect=expect, cwd=cwd, **options)

    return run


def test_two_models_and_a_sweep_give_one_report_in_every_form(run, tmp_path):
    write_library(tmp_path / "head", '__version__ = "2.0"')
    other = tiny.write_model(tmp_path / "other", context=2048)
    (texts := tmp_path / "mine.txt").write_text("My own words, again and again. " * 40)
    flags = ("--scenario", "Chat", "batch", "--sweep", 16, 1500, "--texts", texts)
    result = run("--model", other, *flags, expect=0)

    assert (result.report["status"], result.report["same_model"]) == ("passed", True)
    assert [(r["scenario"], r["speedup"] is not None) for r in result.report["results"]] == [
        *[("chat", True), ("batch", False), ("prompt-16", True), ("prompt-1500", False)],
        *[("chat", True), ("batch", False), ("prompt-16", True), ("prompt-1500", True)],
    ]
    for text in (result.stdout, *(p.read_text() for p in tmp_path.glob("report/compare.[mh]*"))):
        for words in ("bigram 1.0 (its own)", "bigram 2.0 (its own)", "the model holds 1,024"):
            assert words in text
        assert "Past 1,024 tokens: skipped" in text
        assert "Past 1,024 tokens: passed" in text
        assert "Sampler: skipped" in text
    assert (tmp_path / "report/sweep.svg").read_text().count("Speedup, with its interval") == 2


def test_a_clone_is_left_as_it_was_and_only_a_folder_has_its_edits(tmp_path, tiny_model, cache):
    clone = write_engine(write_library(tmp_path / "clone"))
    commit_all(clone)
    write_library(clone, DRIFTS)
    before = folder_digest(clone), folder_digest(clone / ".git")
    flags = ("--model", tiny_model, "--engine", ".", "--scenario", "chat")

    kept = referee(
        "compare", "main", "HEAD", *flags, "--sessions=2", "--max-slowdown=1e6", cwd=clone
    )
    assert (kept.returncode, "uncommitted edits are left out" in kept.stderr) == (0, True)
    assert len(list(cache.glob("reports/*/compare.html"))) == 1
    edited = compare("main", ".", *flags, out=tmp_path / "report", expect=1, cwd=clone)
    assert (edited.report["same_model"], edited.rows["chat"]["same_model"]) == (False, False)
    assert "HEAD runs its own runtime.py" in edited.stderr
    assert (folder_digest(clone), folder_digest(clone / ".git")) == before


def test_a_quick_model_repeats_its_scenarios_to_fill_a_session(run, tmp_path, tiny_model):
    flags = ("--model", tiny_model, "--engine", "engine", "--scenario", "long", "--sessions", 2)
    referee(
        "compare",
        "base",
        "head",
        *flags,
        "--max-slowdown=1e6",
        "--out",
        "o",
        cwd=tmp_path,
        expect=0,
    )
    assert '"requests": 1,' not in (tmp_path / "o/compare.json").read_text()


SAMPLER = """
    import numpy as np

    def sample(self, logprobs, temperature, count):
        noise = np.random.default_rng({seed}).gumbel(size=(count, len(logprobs)))
        return (np.array(logprobs) + {scale} * temperature * noise).argmax(axis=1)

    Runtime.sample = sample
"""


@pytest.mark.parametrize(
    ("seed", "scale", "outcome"), [(None, 1, "passed"), (None, 0.9, "failed"), (7, 1, "failed")]
)
def test_a_sampler_that_is_too_cold_or_never_reseeded_is_another_model(
    run, tmp_path, seed, scale, outcome
):
    other = write_engine(tmp_path / "other", SAMPLER.format(seed=seed, scale=scale))
    result = run("--head-engine", other, "--scenario", "long", expect=int(outcome == "failed"))
    assert (result.checks["sampler"], result.checks["overall"]) == (outcome, "passed")


@pytest.mark.parametrize(
    ("broken", "code", "words"),
    [
        (["head"], 1, "Failed: HEAD could not load the model."),
        (["base", "head"], 3, "Incomplete: BASE could not load the model."),
    ],
)
def test_a_side_that_cannot_load_is_named_with_its_reason(run, tmp_path, broken, code, words):
    for side in broken:
        write_library(tmp_path / side, "raise ValueError('Model type llama not supported.')")
    result = run(expect=code)
    assert words in result.stdout
    assert "Model type llama not supported" in result.stdout
    assert result.report["same_model"] is None


def test_a_side_whose_code_never_runs_gets_no_result(run, tmp_path):
    (tmp_path / "head/bigram.py").rename(tmp_path / "head/unused.py")
    write_library(tmp_path / "engine")
    assert "BASE has its own bigram, but its worker imported another" in run(expect=2).stderr
    assert "imported nothing of BASE, which has unused" in run(sides=["head"] * 2, expect=2).stderr


def test_a_partly_vendored_library_is_not_silently_ignored(run, tmp_path):
    (tmp_path / "head/numpy").mkdir()
    (tmp_path / "head/numpy/patch.py").touch()
    assert "HEAD has its own numpy" in run(expect=2).stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--bisect"], "--bisect needs git refs"),
        (["--head-engine", "vllm"], "nor a folder with a runtime.py"),
        (["--model", "not a model"], "neither a folder nor"),
        (["--sessions", 1], "an interval needs two"),
        (["--sweep", *range(1, 13)], "up to 11 lengths"),
        (["--max-slowdown", "-1"], "0 or more"),
        (["--scenario", "code"], "invalid choice"),
        (["--out", os.devnull], "cannot be written"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_bad_usage_names_its_remedy(run, flags, words):
    assert words in run(*flags, expect=2).stderr


def test_a_missing_wheel_names_its_side(run, tmp_path):
    env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}
    result = run(sides=("./base", "mlx-lm==0.0.0.1"), expect=2, env=env)
    assert "HEAD: mlx-lm==0.0.0.1: has no wheel" in result.stderr


@pytest.mark.parametrize(("side", "code"), [("head", 1), ("base", 3)])
def test_a_failed_build_says_which_side_and_why(run, tmp_path, side, code):
    backend = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    (tmp_path / side / "pyproject.toml").write_text(PROJECT + backend)
    (tmp_path / side / "backend.py").write_text("raise SystemExit('There is no compiler.')")
    result = run(expect=code)
    assert f"{side.upper()} could not be built" in result.stdout
    assert "There is no compiler." in result.report["trouble"]["detail"]
    assert "outside the sandbox" in result.stderr


def test_bisect_finds_a_slowdown_and_steps_over_a_commit_that_cannot_run(run, tmp_path):
    clone, commits = tmp_path / "head", []
    for code in ("", "# 1", "raise ImportError", "# 3", SLEEPS, SLEEPS + "\n# 5"):
        commits.append(commit_all(write_library(clone, code)))
    flags = ("--bisect", "--scenario", "chat", "--sessions", 4, "--max-slowdown", 200)
    found = run(*flags, "--repo", clone, sides=(commits[0], "main"), expect=1).report["bisection"]
    assert (found["fault"], [each["commit"] for each in found["suspects"]]) == (
        "slower",
        [commits[4]],
    )
    assert (found["steps"][0]["commit"], found["steps"][0]["finding"]) == (commits[2], "broken")

    git(clone, "branch", "old", commits[0])
    assert "main...old" in run("--bisect", sides=("main", "old"), cwd=Path(clone), expect=2).stderr
