"""Models that bring Python files of their own."""

import json
import shutil

import pytest

from support.challenges import referee

NEEDS = {
    "tokenizer": (
        "tokenizer_config.json",
        {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}},
        "from transformers import PreTrainedTokenizerFast\n"
        "from .neighbour import NAME\n"
        "class Own(PreTrainedTokenizerFast): pass\n",
    ),
    "architecture": (
        "config.json",
        {"model_type": "own", "model_file": "own.py"},
        "from mlx_lm.models.llama import Model, ModelArgs\n",
    ),
}


def with_own_code(tiny_model, folder, *needs):
    """Lay it out as Hugging Face's cache does, where each file is a link to a nameless one."""
    files = shutil.copytree(tiny_model, folder / "files")
    (files / "neighbour.py").write_text("NAME = 1\n")
    for need in needs:
        name, settings, code = NEEDS[need]
        text = json.dumps(json.loads((files / name).read_text()) | settings)
        (files / name).write_text(text.replace('"own.', f'"{need}_code.'))
        (files / f"{need}_code.py").write_text(code)
    (folder / "model").mkdir()
    for number, path in enumerate(sorted(files.iterdir())):
        (folder / "model" / path.name).symlink_to(path.rename(files / str(number)))
    return folder / "model"


@pytest.mark.parametrize("need", NEEDS)
def test_a_comparison_asks_for_the_flag(tiny_model, tmp_path, need):
    model = with_own_code(tiny_model, tmp_path, need)
    result = referee("compare", "--model", model, "--no-timing", "--check=decode", expect=2)
    assert "add --trust-remote-code" in " ".join(result.stderr.split())


def test_with_the_flag_the_models_own_code_runs(tiny_model, tmp_path):
    model = with_own_code(tiny_model, tmp_path, *NEEDS)
    flags = ("--no-timing", "--check=decode", "--trust-remote-code")
    referee("compare", "--model", model, *flags, expect=0)
