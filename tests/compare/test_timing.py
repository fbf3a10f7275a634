"""The timing, through the whole command: what is on the clock, when it stops, and what it keeps."""

import json
import os
import shutil
import signal
import subprocess
import sys
import zipfile

import psutil
import pytest

from support import tiny
from support.challenges import REFEREE, alive, referee
from support.comparing import compare, write_engine, write_library
from support.installed_mlx_lm import copy_mlx_lm

WITH_LANES = """
import sys
from mlx_referee.cli import main
from mlx_referee.compare.testbed import ModelBench
ModelBench.lanes = 3
ModelBench.compiles_beside_the_checks = True
sys.exit(main())
"""
# Only the timing has no log-probabilities and this temperature.
WRITES_GREEDILY_WHEN_TIMED = """
def make_sampler(temp=0.0, *rest, _sound=make_sampler, **more):
    return _sound(0.0 if temp == 0.8 and not more else temp, *rest, **more)
"""
STOPS_EARLY_WHEN_DEEP = """
def stream_generate(model, tokenizer, prompt, max_tokens=256, _sound=stream_generate, **more):
    return _sound(model, tokenizer, prompt, max_tokens - (len(prompt) > 3000), **more)
"""
REFUSES_A_NEW_LENGTH_OR_AN_OLD_START = """
_SEEN = []
def stream_generate(model, tokenizer, prompt, _sound=stream_generate, **more):
    if more.get("sampler") and len(prompt) > 32:
        assert prompt[:2] not in [each[:2] for each in _SEEN], "a cache could hold its start"
        _SEEN.append(prompt)
        assert len({len(each) for each in _SEEN}) <= 8, "its lengths vary"
    return _sound(model, tokenizer, prompt, **more)
"""


@pytest.fixture
def mlx_lm(tmp_path):
    def run(plants, *flags, expect, **options):
        copy_mlx_lm(tmp_path / "base")
        copy_mlx_lm(tmp_path / "head", plants.items())
        out = tmp_path / "out"
        return compare("./base", "./head", *flags, out=out, expect=expect, cwd=tmp_path, **options)

    return run


@pytest.mark.slow
def test_text_that_is_wrong_only_when_it_is_timed_fails(mlx_lm):
    plants = {
        "sample_utils.py": WRITES_GREEDILY_WHEN_TIMED,
        "generate.py": REFUSES_A_NEW_LENGTH_OR_AN_OLD_START,
    }
    flags = ("--model", "mini:llama", "--scenario", "chat", "--check", "decode")
    result = mlx_lm(plants, *flags, expect=1, command=[sys.executable, "-c", WITH_LANES])
    assert (result.verdicts["decode"], result.checks["overall"]) == ("passed", "failed")
    assert "likelier with always taking the best token" in result.stdout


@pytest.mark.slow
def test_a_shorter_reply_is_no_faster_one(mlx_lm, tmp_path):
    model = tiny.write_model(tmp_path / "model", context=4096)
    flags = ("--model", model, "--scenario", "deep", "--check", "sampler")
    result = mlx_lm({"generate.py": STOPS_EARLY_WHEN_DEEP}, *flags, expect=1)
    assert "Failed: HEAD failed while it ran." in result.stdout
    assert "stopped_short" in result.stdout


@pytest.fixture
def command(tmp_path, tiny_model):
    write_library(tmp_path / "base")
    write_library(tmp_path / "head")
    write_engine(tmp_path / "engine")
    flags = ["--engine=engine", "--scenario=chat", "--max-slowdown=1e6", "--out=out"]
    return ["compare", "base", "head", f"--model={tiny_model}", *flags]


def report(tmp_path):
    referee("validate", tmp_path / "out", expect=0)
    return json.loads((tmp_path / "out/compare.json").read_text())


@pytest.mark.parametrize(("precision", "reason"), [("1e6", "precision"), ("0", "time")])
def test_even_with_no_time_left_there_are_six_sessions(command, tmp_path, precision, reason):
    result = referee(*command, "--precision", precision, "--time=0,01", cwd=tmp_path, expect=0)
    comparison = report(tmp_path)
    (model,) = comparison["models"]
    assert (model["stopped_by"], len(model["sessions"])) == (reason, 6)
    assert 0 < comparison["timed_seconds"] < model["seconds"] <= comparison["seconds"]
    assert "1 done" in result.stderr


def test_a_prompt_that_base_crashes_on_costs_only_the_length(command, tmp_path):
    crashes = "logits = lambda tokens, sound=logits: sound(tokens) if len(tokens) < 200 else 1 / 0"
    write_library(tmp_path / "base", crashes)
    referee(*command, "--quick", "--sessions=2", "--check=decode", cwd=tmp_path, expect=0)
    assert len(report(tmp_path)["models"][0]["sessions"]) == 2


SLOW_START = """
import time
time.sleep(0.4)
_SEEN = set()
def logits(tokens, sound=logits):
    if len(tokens) > 1 and len(tokens) not in _SEEN:
        _SEEN.add(len(tokens))
        time.sleep(0.2)
    return sound(tokens)
"""


def test_one_off_costs_are_rows_of_their_own(command, tmp_path):
    write_library(tmp_path / "head", SLOW_START)
    referee(*command, "--quick", "--sessions=2", "--check=sampler", cwd=tmp_path, expect=0)
    comparison = report(tmp_path)
    costs = {cost["name"]: cost["head"] for cost in comparison["costs"]}
    assert costs["loading"] >= 0.4
    assert costs["new lengths"] >= costs["first request"] >= 0.2
    assert comparison["costs"][-1]["name"] == "peak memory"


def test_an_interrupted_comparison_reports_its_sessions(command, tmp_path):
    words = [*REFEREE, *command, "--sessions=200", "--quick", "--verbose"]
    printing = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(words, cwd=tmp_path, **printing) as process:
        lines = iter(process.stdout)
        next(line for line in lines if "The first timed request" in line)
        for _ in range(2):
            next(line for line in lines if "The candidate loaded" in line)
        workers = psutil.Process(process.pid).children(recursive=True)
        os.kill(process.pid, signal.SIGTERM)
        printed = "".join(lines)
    assert process.returncode in (-signal.SIGTERM, 128 + signal.SIGTERM)
    assert "Incomplete: the comparison was interrupted after" in printed
    comparison = report(tmp_path)
    assert (comparison["status"], comparison["interrupted"]) == ("incomplete", True)
    assert comparison["results"][0]["speedup"] > 0
    assert not alive(workers)


KERNEL = """
def load(weights, context, sound=load):
    kernel = context.scratch / "mlx/kernel"
    if not kernel.exists():
        assert not (weights / "vocab.txt").exists(), "it compiles again"
        kernel.parent.mkdir()
        kernel.write_text(bigram.__version__)
    assert kernel.read_text(), "Could not load C++ shared library: file too short"
    assert kernel.read_text() == bigram.__version__, "it has another version's kernel"
    return sound(weights, context)
"""


def test_kernels_are_kept_between_runs_by_the_code_that_made_them(command, tmp_path, cache):
    write_engine(tmp_path / "engine", KERNEL)
    write_library(tmp_path / "head", '__version__ = "2.0"')
    model = shutil.copytree(command.pop(3).removeprefix("--model="), tmp_path / "model")

    def run(expect):
        flags = ("--model", model, "--quick", "--sessions=2")
        return referee(*command, *flags, cwd=tmp_path, expect=expect).stdout

    run(expect=0)
    for archive in cache.glob("kernels/*/*"):
        with zipfile.ZipFile(archive, "w") as half_written:
            half_written.writestr("mlx/kernel", "")
    run(expect=0)
    (model / "vocab.txt").write_text("It tells the engine that it must not compile.")
    run(expect=0)
    write_library(tmp_path / "head", '__version__ = "3.0"')
    assert "it compiles again" in run(expect=1)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--time", "0"], "must be minutes"),
        (["--time", "5m"], "must be minutes"),
        (["--time", "1441"], "at most 1,440"),
        (["--precision", "nan"], "must be a percentage"),
        (["--precision", "2", "--sessions", "8"], "Leave out one"),
        (["--precision", "2", "--quick"], "Leave out one"),
    ],
)
def test_a_bad_limit_names_its_remedy(command, tmp_path, flags, words):
    assert words in referee(*command, *flags, cwd=tmp_path, expect=2).stderr
