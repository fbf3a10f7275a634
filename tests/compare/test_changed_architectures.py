import shutil

import pytest

from mlx_referee.compare.changed_architectures import changed_architectures
from support.installed_mlx_lm import MLX_LM, copy_mlx_lm

ONE_OF_EACH_KIND = ["llama", "gemma3_text", "qwen3_moe", "qwen3_5", "deepseek_v3"]
INSTALLED = MLX_LM.parent


@pytest.fixture
def head(tmp_path):
    return copy_mlx_lm(tmp_path) / "mlx_lm"


def edit(package, *files, text="# changed\n"):
    for file in files:
        (package / file).parent.mkdir(parents=True, exist_ok=True)
        with (package / file).open("a") as source:
            source.write(text)


def changes(head, most=20):
    return changed_architectures([INSTALLED], [head.parent, INSTALLED], "mlx-lm", most)


def test_a_changed_model_comes_before_those_that_import_it(head):
    edit(head, "models/qwen3_next.py")
    chosen = changes(head).chosen
    assert chosen[:2] == ["qwen3_next", "qwen3_5"]
    assert "qwen3_5_moe" in chosen
    assert "llama" not in chosen


def test_added_and_removed_models_are_named(head):
    edit(head, "models/novel.py", text="class Model:\n    pass\n")
    (head / "models/helium.py").unlink()
    assert changes(head).chosen == ["helium", "novel"]


def test_a_helper_gets_a_user_of_each_kind(head):
    edit(head, "models/rope_utils.py")
    assert changes(head).chosen[:4] == ["llama", "gpt_oss", "phi3", "internlm2"]


def test_a_limit_leaves_something_of_each_helper_and_lists_the_rest(head):
    edit(head, "models/mla.py", "models/ssm.py")
    found = changes(head, most=2)
    assert found.chosen == ["deepseek_v3", "mamba2"]
    assert "falcon_h1" in found.left_out


def test_a_new_helper_is_followed_to_its_users(head, tmp_path):
    edit(head, "models/novel_scan.py")
    edit(head, "models/helium.py", text="from mlx_lm.models import (\n    novel_scan,\n)\n")
    base = shutil.copytree(head, tmp_path / "base/mlx_lm")
    edit(head, "models/novel_scan.py")
    assert changed_architectures([base.parent], [head.parent], "mlx-lm", 9).chosen == ["helium"]


def test_shared_code_adds_one_of_each_kind(head):
    edit(head, "generate.py", "models/phi3.py")
    assert changes(head).chosen == ["phi3", *ONE_OF_EACH_KIND]


def test_a_change_to_the_caches_adds_the_rarer_caches(head):
    edit(head, "models/cache.py")
    assert changes(head).chosen == [*ONE_OF_EACH_KIND, "llama4", "step3p5", "falcon_h1"]


def test_with_no_change_the_usual_few_are_chosen_and_none_is_left_out(head):
    edit(head, "README.md", "models/__pycache__/phi3.cpython-311.pyc")
    found = changes(head, most=3)
    assert found.chosen == ONE_OF_EACH_KIND[:3]
    assert found.left_out == []


def test_a_kind_is_taken_from_what_both_sides_have(head):
    (head / "models/qwen3_5.py").unlink()
    edit(head, "generate.py")
    assert "qwen3_next" in changes(head).chosen


def test_a_file_that_no_model_type_could_name_is_not_chosen(head):
    (head / "models/a `b`.py").write_bytes(b"class Model: '\xff'")
    assert changes(head).chosen == ONE_OF_EACH_KIND


def test_transformers_folders_give_their_causal_language_models(tmp_path):
    base = tmp_path / "base/transformers"
    shutil.copytree(INSTALLED / "transformers/models/auto", base / "models/auto")
    edit(base, "__init__.py", "models/gemma3/modeling_gemma3.py", "models/vit/modeling_vit.py")
    edit(base, "models/phi3/modeling_phi3.py", text="from ..gemma3.modeling_gemma3 import Norm\n")
    edit(base, "models/olmo/modular_olmo.py", text="from ..gemma3.modeling_gemma3 import Norm\n")
    head = shutil.copytree(base, tmp_path / "head/transformers")
    edit(head, "models/gemma3/modeling_gemma3.py", "models/vit/modeling_vit.py")
    found = changed_architectures([base.parent], [head.parent], "transformers", 9)
    assert found.chosen == ["gemma3", "gemma3_text", "phi3"]
