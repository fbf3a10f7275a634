"""The whole command, on a library so small that its workers start at once."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from mlx_referee.compare.report_folder import write_report
from mlx_referee.storage.trees import folder_digest
from support import tiny
from support.challenges import REFEREE, alive, commit_all, git, need, referee, wait_for
from support.comparing import (
    DRIFTS,
    compare,
    comparison_of,
    model_record,
    write_engine,
    write_library,
    write_project,
)
from support.hub import REPO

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
    result = run("--model", other, *flags, expect=3)

    assert "Incomplete: a scenario that was asked for could not run." in result.stdout
    assert result.report["same_model"] is True
    assert [(r["scenario"], r["speedup"] is not None) for r in result.report["results"]] == [
        *[("chat", True), ("batch", False), ("prompt-16", True), ("prompt-1500", False)],
        *[("chat", True), ("batch", False), ("prompt-16", True), ("prompt-1500", True)],
    ]
    for text in (result.stdout, *(p.read_text() for p in tmp_path.glob("report/compare.[mh]*"))):
        for words in ("bigram 1.0 (its own)", "bigram 2.0 (its own)", "the model holds 1,024"):
            assert words in text
        assert "long-prompt" in text
        assert "sampler (it has no sample())" in text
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
    ("seed", "scale", "outcome"), [(None, 1, "passed"), (None, 0.9, "changed"), (7, 1, "changed")]
)
def test_a_sampler_that_is_too_cold_or_never_reseeded_is_another_model(
    run, tmp_path, seed, scale, outcome
):
    other = write_engine(tmp_path / "other", SAMPLER.format(seed=seed, scale=scale))
    result = run("--head-engine", other, "--scenario", "long", expect=int(outcome != "passed"))
    assert (result.verdicts["sampler"], result.checks["overall"]) == (outcome, "passed")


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


def test_with_no_timing_a_runtime_is_checked_and_replayed(run, tmp_path):
    passed = run("--no-timing", expect=0)
    assert (passed.verdicts["decode"], passed.checks["overall"]) == ("passed", "passed")
    assert (passed.rows, passed.report["models"][0]["sessions"]) == ({}, [])
    write_library(tmp_path / "head", DRIFTS)
    assert run("--no-timing", expect=1).verdicts["plain-pass"] == "changed"
    assert "accepted change in plain-pass" in run("--no-timing", "--accept-change", expect=0).stdout


def test_a_scenario_that_only_head_lacks_fails(run, tmp_path):
    write_engine(tmp_path / "engine", "Runtime.lacks = getattr(bigram, 'LACKS', [])")
    write_library(tmp_path / "head", "LACKS = ['long']")
    assert "Failed: HEAD is another model. It fails long-prompt." in run(expect=1).stdout


def test_two_sides_that_crash_alike_on_every_request_do_not_pass(run, tmp_path):
    crashes = "logits = lambda tokens, sound=logits: sound(tokens) if max(tokens) < 4 else 1 / 0"
    for side in ("base", "head"):
        write_library(tmp_path / side, crashes)
    assert "Incomplete: BASE failed while it ran." in run("--no-timing", expect=3).stdout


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
        (["--repo", "~nouser/x"], "--repo ~nouser/x: is not a folder"),
        (["--engine", "~nouser/x"], "nor a folder with a runtime.py"),
        (["--model", "~nouser/x"], "--model ~nouser/x: is not a folder"),
        (["--texts", "~nouser/x"], "~nouser/x"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_bad_usage_names_its_remedy(run, flags, words):
    assert words in run(*flags, expect=2).stderr


@pytest.mark.parametrize(
    ("head", "flags"),
    [
        ("mian", []),
        ("head", ["--engine", "vllm"]),
        ("head", ["--sessions", 1]),
        ("head", ["--scenario", "code"]),
    ],
)
def test_a_mistake_in_the_command_leaves_no_earlier_verdict(run, tmp_path, head, flags):
    write_report(comparison_of(model_record({"chat": [0.99, 1.01]})), tmp_path / "report")
    run(*flags, sides=("base", head), expect=2)
    assert list((tmp_path / "report").iterdir()) == []


def test_a_result_that_cannot_be_printed_is_still_stored(run, tmp_path):
    if not Path("/dev/full").exists():
        pytest.skip("only Linux has /dev/full")
    write_library(tmp_path / "head", "raise ImportError")
    result = run(expect=1, command=["sh", "-c", '"$@" >/dev/full', "sh", *REFEREE])
    assert result.report["status"] == "failed"
    assert "could not be printed (No space left on device)" in result.stderr
    assert "Traceback" not in result.stderr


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


def test_bisect_finds_the_commit_from_which_head_cannot_load(run, tmp_path):
    clone = tmp_path / "head"
    codes = ("", "# 1", "raise ImportError", "raise ImportError  # 3")
    commits = [commit_all(write_library(clone, code)) for code in codes]
    result = run("--bisect", "--no-timing", "--repo", clone, sides=(commits[0], "main"), expect=1)
    assert [each["commit"] for each in result.report["bisection"]["suspects"]] == [commits[2]]


def test_a_gpu_that_is_not_there_is_a_mistake_in_the_command(run):
    if sys.platform == "darwin":
        pytest.skip("Metal cannot be hidden")
    result = run("--device", "gpu", expect=2, env={"CUDA_VISIBLE_DEVICES": ""})
    assert "--device gpu: MLX finds neither Metal nor CUDA" in result.stderr


def test_a_src_layout_a_linked_package_and_a_linked_engine_simply_work(run, tmp_path):
    write_library(tmp_path / "layout/src")
    package = write_library(tmp_path / "real/bigram", '__version__ = "2.0"')
    (package / "bigram.py").rename(package / "__init__.py")
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/bigram").symlink_to("../real/bigram")
    (tmp_path / "engine/runtime.py").rename(tmp_path / "real/runtime.py")
    (tmp_path / "engine/runtime.py").symlink_to("../real/runtime.py")
    result = run("--scenario", "long", sides=("layout", "linked"), expect=0)
    assert "BASE imported: bigram 1.0 (its own)" in result.stdout
    assert "HEAD imported: bigram 2.0 (its own)" in result.stdout


def test_a_side_is_not_blamed_for_a_linked_file_that_was_too_large_to_copy(run, tmp_path):
    (tmp_path / "large").mkdir()
    with (tmp_path / "large/table.bin").open("wb") as file:
        file.truncate(5 << 30)
    (tmp_path / "head/data").symlink_to("../large")
    write_library(tmp_path / "head", "open(__file__.replace('bigram.py', 'data/table.bin'))")
    assert "HEAD needs 'data/table.bin', which was left out" in run(expect=2).stderr


def test_a_build_is_reused_only_while_it_and_all_that_it_was_made_from_are_the_same(
    run, tmp_path, cache
):
    head = write_project(tmp_path / "built")
    (head / "bigram.py").symlink_to(tmp_path / "head/bigram.py")

    def builds(expect, **env):
        result = run("--scenario", "long", sides=("base", "built"), expect=expect, env=env)
        return "Building HEAD" in result.stderr

    assert builds(expect=0)
    assert not builds(expect=0)
    (cached,) = cache.glob("packages/*/files/bigram.py")
    cached.write_text("raise SystemError")
    assert builds(expect=0)
    write_library(tmp_path / "head", DRIFTS)
    assert builds(expect=1)
    assert builds(expect=1, CMAKE_ARGS="-DFAST=ON")


@pytest.fixture
def start(run, tmp_path, tiny_model):
    """Starts a comparison, and returns it while HEAD's build waits for the file `go`."""
    write_project(
        tmp_path / "head",
        f"""
        import pathlib, time
        pathlib.Path({str(tmp_path / "waiting")!r}).touch()
        while not os.path.exists({str(tmp_path / "go")!r}):
            time.sleep(0.02)
        """,
    )
    started = []

    def start(model=tiny_model, **env):
        flags = ["--engine=engine", "--scenario=long", "--quick", "--sessions=2", "--out=report"]
        command = [*REFEREE, "compare", "base", "head", f"--model={model}", "--max-slowdown=1e6"]
        printing = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = subprocess.Popen(
            [*command, *flags], cwd=tmp_path, env=os.environ | env, **printing
        )
        started.append(process)
        wait_for(lambda: (tmp_path / "waiting").exists() or process.poll() is not None)
        assert process.poll() is None, process.communicate()[0]
        return process

    yield start
    (tmp_path / "go").touch()
    for process in started:
        with process:
            process.kill()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_a_killed_comparison_leaves_no_pip_and_no_earlier_verdict(start, tmp_path, cache, number):
    write_report(comparison_of(model_record({"chat": [0.99, 1.01]})), tmp_path / "report")
    process = start()
    building = psutil.Process(process.pid).children(recursive=True)
    assert any("pip" in each.cmdline() for each in building)
    process.send_signal(number)
    process.wait()
    wait_for(lambda: not alive(building))
    assert list((tmp_path / "report").iterdir()) == []
    referee("clean", "--all", expect=0)
    assert [*cache.glob("temporary/*"), *cache.glob("packages/*")] == []


def test_clean_beside_a_comparison_leaves_what_that_is_using(start, tmp_path, hub, cache):
    write_project(tmp_path / "base")
    process = start(REPO, **hub.env)
    referee("clean", "--all", expect=0)
    (tmp_path / "go").touch()
    assert "Passed: HEAD is the same model" in process.communicate()[0]
    referee("clean", "--all", expect=0)
    assert [*cache.glob("models/*"), *cache.glob("packages/*")] == []


def test_a_cache_that_is_damaged_during_a_comparison_is_no_sides_fault(start, tmp_path, cache):
    write_project(tmp_path / "base")
    process = start()
    (cached,) = cache.glob("packages/*/files/bigram.py")
    cached.write_text(f"{cached.read_text()}\n{DRIFTS}")
    (tmp_path / "go").touch()
    assert "removed or damaged during the comparison" in process.communicate()[0]
    assert process.returncode == 3


def test_a_result_that_cannot_go_to_its_folder_is_shown_and_kept(start, tmp_path, cache):
    process = start()
    (tmp_path / "report").mkdir()
    (tmp_path / "report/compare.md").write_text("Mine.")
    (tmp_path / "go").touch()
    printed = process.communicate()[0]
    assert printed.index("Passed: HEAD is the same model") < printed.index("could not be written")
    assert (process.returncode, (tmp_path / "report/compare.md").read_text()) == (3, "Mine.")
    (kept,) = cache.glob("reports/*/compare.json")
    assert json.loads(kept.read_text())["status"] == "passed"


@pytest.fixture
def on_a_small_disk(run, tmp_path, tiny_model):
    """Compares with a memory file system at `disk`, which only that command sees."""

    def on_a_small_disk(size, *flags, **env):
        (tmp_path / "disk").mkdir()
        mount = ["bwrap", "--dev-bind", "/", "/", "--size", str(size), "--tmpfs", tmp_path / "disk"]
        need(shutil.which("bwrap") and not subprocess.call([*mount, "true"]), "bubblewrap 0.7")
        usual = ("--model", tiny_model, "--engine=engine", "--scenario=long", "--quick")
        options = {"command": [*mount, *REFEREE], "cwd": tmp_path, "env": env}
        return referee("compare", "base", "head", *usual, *flags, expect=3, **options)

    return on_a_small_disk


def test_a_full_folder_for_the_report_is_found_before_the_work(on_a_small_disk):
    result = on_a_small_disk(4096, "--out", "disk/report")
    assert "No space left on device" in result.stderr
    assert "Testing the sandbox" not in result.stderr


@pytest.mark.parametrize("step", ["build", "checkout", "load"])
def test_a_disk_that_fills_up_is_not_heads_fault_or_the_users(on_a_small_disk, tmp_path, step):
    fills = "import tempfile\nwith tempfile.TemporaryFile() as file: file.write(bytes(9 << 20))"
    if step == "load":
        write_library(tmp_path / "head", fills)
    elif step == "build":
        write_project(tmp_path / "head", fills)
    else:
        (tmp_path / "head").rename(clone := tmp_path / "clone")
        (clone / "large").write_bytes(b"x" * (9 << 20))
        commit_all(clone)
        git(clone, "branch", "head")
    flags = ("--repo", "clone") if step == "checkout" else ()
    result = on_a_small_disk(8 << 20, *flags, MLX_REFEREE_CACHE=str(tmp_path / "disk"))
    assert "Incomplete: this machine could not finish the comparison." in result.stdout
