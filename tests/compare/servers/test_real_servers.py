"""The real servers, on a tiny model."""

import json
import shutil

import pytest

from support.challenges import tool
from support.comparing import compare
from support.installed_mlx_lm import copy_mlx_lm, replace_once

pytestmark = pytest.mark.slow
CHECKED = ("plain-pass", "decode", "batch", "prefix", "sampler", "text", "stopping")


def verdicts_of(result, *checks):
    return {result.verdicts[check] for check in checks}


def test_a_wrong_rope_base_and_a_wrong_template_are_found_in_llama_server(models, tmp_path):
    program = tool("llama-server")
    template = tmp_path / "other.jinja"
    template.write_text("{% for m in messages %}{{ m.content }}:{% endfor %}")
    options = ("--head-option", "rope-freq-base=500", f"chat-template-file={template}")
    flags = ("--model", models / "f32.gguf", "--no-timing", "--check", "plain-pass", "prompt")
    result = compare(program, program, *flags, *options, out=tmp_path / "out", expect=1)
    assert verdicts_of(result, "plain-pass", "prompt") == {"changed"}
    assert result.verdicts["decode"] == "passed"


def test_ollama_is_checked_and_timed_with_no_copy_of_the_model(models, tmp_path):
    program = tool("ollama")
    flags = ("--model", models / "f32.gguf", "--scenario", "chat")
    result = compare(program, program, *flags, out=tmp_path, expect=0)
    assert verdicts_of(result, "plain-pass", "decode", "batch", "prefix", "sampler") == {"passed"}
    assert result.rows["chat"]["speedup"]


def test_mlx_lm_on_a_folder_is_the_same_model_as_llama_server_on_its_gguf(models, tmp_path):
    flags = ("--model", models / "folder", "--head-model", models / "f32.gguf")
    timed = ("--scenario", "batch", "turns")
    result = compare("installed", tool("llama-server"), *flags, *timed, out=tmp_path, expect=0)
    assert result.report["same_model"]
    assert verdicts_of(result, *CHECKED, "reuse", "prompt", "penalties") == {"passed"}
    assert result.checks == dict.fromkeys(("batch", "turns", "overall"), "passed")
    assert result.report["quality"][0]["kl"] < 1e-3


def test_a_fault_in_mlx_lms_sampler_is_found_through_its_server(models, tmp_path):
    head = copy_mlx_lm(tmp_path / "head")
    replace_once(head / "mlx_lm/sample_utils.py", "[..., top_k:]", "[..., top_k - 1 :]")
    flags = ("--engine", "mlx-lm-server", "--model", models / "folder", "--no-timing")
    result = compare("installed", head, *flags, out=tmp_path / "out", expect=1)
    assert result.verdicts.pop("sampler") == "changed"
    assert set(result.verdicts.values()) == {"passed", "skipped"}


def test_mlx_lms_server_lives_with_a_window_and_its_loop_for_seeds_is_checked(models, tmp_path):
    """Such a cache cannot be trimmed, so it keeps entries on which that server would die."""
    model = shutil.copytree(models / "folder", tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    layers = ["sliding_attention"] * (config["num_hidden_layers"] - 1) + ["full_attention"]
    (model / "config.json").write_text(
        json.dumps(config | {"sliding_window": 16, "layer_types": layers})
    )
    head = copy_mlx_lm(tmp_path / "head")
    is_in_order = "if self._idx == v.shape[2]"
    wrapped = f"{is_in_order} or self.offset > self.max_size:"
    replace_once(head / "mlx_lm/models/cache.py", f"{is_in_order}:", wrapped)
    flags = ("--engine", "mlx-lm-server", "--model", model, "--no-timing", "--check", "prefix")
    result = compare("installed", head, *flags, out=tmp_path / "out", expect=1)
    assert (result.verdicts["decode"], result.verdicts["prefix"]) == ("passed", "failed")


def test_mlx_lms_server_says_at_once_why_it_cannot_load_a_model(models, tmp_path):
    head = copy_mlx_lm(tmp_path / "head")
    (head / "mlx_lm/models/llama.py").write_text("raise ValueError('out of wool')")
    flags = ("--engine", "mlx-lm-server", "--model", models / "folder", "--no-timing")
    result = compare("installed", head, *flags, out=tmp_path / "out", expect=1)
    detail = result.report["models"][0]["trouble"]["detail"]
    assert "out of wool\nIt exited with 1." in detail
    assert "/health" not in detail
