"""The checks on transformers itself, with a fault planted in several of its parts."""

import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from mlx_referee.compare.copies import LeftOut
from mlx_referee.compare.environments import Recipe, prepare_side
from mlx_referee.compare.sides import Pins
from mlx_referee.progress import Progress
from support.comparing import compare

# The tests of one group share a cache, so PyTorch is installed once.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("torch")]

TORCH = "torch==2.13.0"
PLANTS = [
    ("generation/logits_process.py", "<= (1 - self.top_p)", "<= self.top_p"),
    ("generation/stopping_criteria.py", ">= self.target_lens", "> self.target_lens"),
    ("cache_utils.py", "values[..., : -abs(tokens_to_remove)", "values[..., -tokens_to_remove:"),
    ("generation/continuous_batching/continuous_api.py", "self.cancel_queue.put(request_id)", "0"),
]
FAILING = ("sampler", "stopping", "prefix", "speculation", "batch")
PASSING = ("plain-pass", "decode", "penalties")


@pytest.fixture
def with_torch(tmp_path):
    """Variables under which the referee has PyTorch, as if it were installed beside it."""
    recipe = Recipe("candidate", Pins(TORCH, (TORCH,)), "transformers")
    (packages,) = prepare_side(recipe, tmp_path / "pinned", Progress(), LeftOut()).packages
    link = tmp_path / "site-packages"
    link.symlink_to(packages)
    return {"PYTHONPATH": str(link)}


@pytest.fixture
def planted(tmp_path):
    copy = tmp_path / "head/transformers"
    shutil.copytree(Path(find_spec("transformers").origin).parent, copy)
    for name, right, wrong in PLANTS:
        source = (copy / name).read_text()
        assert right in source, name
        (copy / name).write_text(source.replace(right, wrong))
    return copy.parent


def test_faults_in_transformers_fail_their_own_checks_and_no_others(planted, with_torch, tmp_path):
    flags = ("--model", "mini:llama", "--engine", "transformers", "--no-timing")
    checks = ("--check", *FAILING, *PASSING)
    out = tmp_path / "report"
    result = compare(TORCH, planted, *flags, *checks, out=out, expect=1, env=with_torch)
    findings = result.report["models"][0]["findings"]

    def checks_that(*verdicts):
        return {finding["check"] for finding in findings if finding["verdict"] in verdicts}

    assert checks_that("failed", "changed") == set(FAILING)
    assert checks_that("passed") >= set(PASSING)
    assert checks_that("already broken", "fixed") == set()


def test_as_a_third_engine_it_says_whose_plain_pass_is_right(with_torch, tmp_path):
    shutil.copytree(Path(find_spec("mlx_lm").origin).parent, tmp_path / "base/mlx_lm")
    with (tmp_path / "base/mlx_lm/models/llama.py").open("a") as source:
        source.write("\nMLP.__call__ = lambda self, x, right=MLP.__call__: 1.1 * right(self, x)\n")
    flags = ("--model", "mini:llama", "--check", "plain-pass", "--reference", "transformers")
    options = {"out": tmp_path / "report", "env": with_torch}
    result = compare(tmp_path / "base", "mlx-lm==0.32.2", *flags, expect=0, **options)
    assert "Passed: HEAD has fixed plain-pass" in result.stdout


def test_a_port_of_a_mixture_is_placed_against_it(with_torch, tmp_path):
    port = tmp_path / "port/mlx_lm"
    shutil.copytree(Path(find_spec("mlx_lm").origin).parent, port)
    source = port / "models/qwen3_moe.py"
    source.write_text(source.read_text().replace("if self.norm_topk_prob:", "if False:"))
    engines = ("--engine", "transformers", "--head-engine", "mlx-lm")
    flags = ("--model", "mini:qwen3_moe", "--check", "plain-pass", *engines)
    result = compare(TORCH, port.parent, *flags, out=tmp_path / "report", expect=1, env=with_torch)
    assert result.report["divergence"] == {"layer": 0, "module": "router"}
    search = result.report["models"][0]["layer_search"]
    assert [each["differs"] for each in search["modules"]] == [False, False, False, True]
    assert search["tensors"] == []
