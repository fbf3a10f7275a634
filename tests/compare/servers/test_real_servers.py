"""The real servers, on a tiny model."""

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
