"""The checks on transformers itself, with a fault planted in several of its parts."""

import shutil
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest

from mlx_referee.compare.copies import LeftOut
from mlx_referee.compare.environments import Recipe, prepare_side
from mlx_referee.compare.sides import Pins
from mlx_referee.progress import Progress
from support.comparing import compare
from support.installed_mlx_lm import copy_mlx_lm, replace_once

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


@pytest.fixture(scope="module")
def with_torch(tmp_path_factory):
    """Variables under which the referee has PyTorch, as if it were installed beside it."""
    folder = tmp_path_factory.mktemp("torch")
    recipe = Recipe("candidate", Pins(TORCH, (TORCH,)), "transformers")
    (packages,) = prepare_side(recipe, folder / "pinned", Progress(), LeftOut()).packages
    link = folder / "site-packages"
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
    base = f"safetensors=={version('safetensors')}"  # a side needs something of its own
    result = compare(base, planted, *flags, *checks, out=out, expect=1, env=with_torch)
    findings = result.report["models"][0]["findings"]

    def checks_that(*verdicts):
        return {finding["check"] for finding in findings if finding["verdict"] in verdicts}

    assert checks_that("failed", "changed") == set(FAILING)
    assert checks_that("passed") >= set(PASSING)
    assert checks_that("already broken", "fixed") == set()


def test_as_a_third_engine_it_says_whose_plain_pass_is_right(with_torch, tmp_path):
    wrong = "MLP.__call__ = lambda self, x, right=MLP.__call__: 1.1 * right(self, x)"
    base = copy_mlx_lm(tmp_path / "base", [("models/llama.py", wrong)])
    flags = ("--model", "mini:llama", "--check", "plain-pass", "--reference", "transformers")
    options = {"out": tmp_path / "report", "env": with_torch}
    result = compare(base, copy_mlx_lm(tmp_path / "head"), *flags, expect=0, **options)
    assert "Passed: HEAD has fixed plain-pass" in result.stdout


def test_a_port_of_a_mixture_is_placed_against_it(tmp_path):
    port = copy_mlx_lm(tmp_path / "port")
    replace_once(port / "mlx_lm/models/qwen3_moe.py", "if self.norm_topk_prob:", "if False:")
    engines = ("--engine", "transformers", "--head-engine", "mlx-lm")
    flags = ("--model", "mini:qwen3_moe", "--check", "plain-pass", *engines)
    result = compare(TORCH, port, *flags, out=tmp_path / "report", expect=1)
    assert result.report["divergence"] == {"layer": 0, "module": "router"}
    search = result.report["models"][0]["layer_search"]
    assert [each["differs"] for each in search["modules"]] == [False, False, False, True]
    assert search["tensors"] == []
