import json
import shutil

import pytest

from mlx_referee.worker.tokenizer import TokenizerHost

THINKING = (
    "{{ messages[0].content }}{{ effort }}"
    "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}"
)


def prompt(model, tmp_path, settings, **chat):
    file = shutil.copytree(model, tmp_path / "model") / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    host = TokenizerHost()
    host.load(str(file.parent), **chat)
    return host.decode(host.chat(["Why?"]))[0]


@pytest.mark.parametrize(
    ("chat", "expected"),
    [
        ({}, "<s>Why?<think></think>"),
        ({"template_options": {"enable_thinking": True, "effort": "low"}}, "<s>Why?low"),
        ({"assistant_prefix": "Answer:"}, "<s>Why?<think></think>Answer:"),
    ],
)
def test_thinking_is_off_unless_the_challenge_says_otherwise(tiny_model, tmp_path, chat, expected):
    assert prompt(tiny_model, tmp_path, {"chat_template": THINKING}, **chat) == expected


def test_a_template_that_only_mlx_lm_has_is_used(tiny_model, tmp_path):
    settings = {"chat_template": None, "chat_template_type": "deepseek_v32"}
    text = prompt(tiny_model, tmp_path, settings)
    assert "Assistant" in text
    assert text.endswith("</think>")
