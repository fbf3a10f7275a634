import json
import shutil

import pytest
from tokenizers import Tokenizer

from mlx_referee.contest.commands.settings import update_settings
from mlx_referee.contest.tracks.speed.golden import Copier
from mlx_referee.formats.golden import read_golden
from support import tiny
from support.challenges import referee


def golden_of(challenge):
    return read_golden(challenge.path / "public/golden.json")


def test_fed_tokens_are_sampled_and_never_what_copying_predicts(initialised):
    cases = golden_of(initialised).cases
    assert [len(case.steps) for case in cases] == [256, 256] + [1] * (len(cases) - 2)
    for case in cases[:2]:
        assert (len(case.prompt_tokens), case.prompt_tokens.count(0)) == (512, 1)  # one BOS
        assert 0 < sum(step.fed == step.expected for step in case.steps) < 200
        copier = Copier(case.prompt_tokens)
        for step in case.steps:
            assert step.fed not in [0, 1, *copier.guesses()]
            copier.append(step.fed)


def test_the_same_seed_gives_the_same_golden(challenge, tmp_path):
    before = golden_of(challenge)
    for seed, same in ((0, True), (1, False)):
        referee("golden", challenge.path, "--seed", seed, "--out", tmp_path / "g.json", expect=0)
        assert (read_golden(tmp_path / "g.json") == before) is same


def test_too_little_text_is_explained_and_the_old_golden_stays(challenge, tmp_path):
    before = golden_of(challenge)
    (text := tmp_path / "short.txt").write_text("Too short.")
    stderr = referee("golden", challenge.path, "--texts", text, expect=2).stderr
    assert "'short' is skipped" in stderr
    assert "0 distinct prompts of 40 tokens, and 2 are needed" in stderr
    assert golden_of(challenge) == before


def write_mlxfast(challenge, prompt, expected):
    case = {"name": "old case", "prompt_tokens": prompt, "expected_tokens": expected}
    (path := challenge.path / "public/golden.json").write_text(
        json.dumps({"version": 1, "cases": [case]})
    )
    return path


def test_an_mlxfast_golden_is_upgraded_and_a_degenerate_case_is_warned_of(challenge):
    for side in ("baseline", "submission"):  # a model that always says token 7
        challenge.on_step("logits = logits + 100 * (mx.arange(512) == 7)", side)
    path = write_mlxfast(challenge, list(range(40)), [7] * 24)
    assert "referee golden --upgrade" in challenge.run(expect=2).stderr
    stderr = referee("golden", challenge.path, "--upgrade", path, expect=0).stderr
    assert "WARNING: Case old-case is degenerate" in stderr
    (case,) = golden_of(challenge).cases
    assert [(step.expected, step.fed) for step in case.steps] == [(7, 7)] * 24
    challenge.run(expect=0, quick=False)


@pytest.mark.parametrize(
    ("prompt", "expected", "message"),
    [
        (40, [7] * 24, "Check that the golden is for this model"),
        (30, [7] * 24, "has 30 tokens. Set workload.prompt_tokens"),
        (40, [9999] * 24, "beyond the vocabulary"),
    ],
)
def test_an_mlxfast_golden_that_does_not_fit_is_left_alone(challenge, prompt, expected, message):
    path = write_mlxfast(challenge, list(range(prompt)), expected)
    assert message in referee("golden", challenge.path, "--upgrade", path, expect=2).stderr
    assert "expected_tokens" in path.read_text()


def test_a_golden_that_would_be_too_large_is_refused_before_it_is_recorded(challenge):
    before = (challenge.path / "public/golden.json").read_bytes()
    challenge.set(official={"decode_tokens": 8192})
    result = referee("golden", challenge.path, "--cases", 40, expect=2)
    assert "Use fewer cases" in result.text
    assert "Recording" not in result.text
    assert (challenge.path / "public/golden.json").read_bytes() == before


def test_cases_come_from_all_over_a_text(challenge, tiny_model, tmp_path):
    parts = {"front": 60, "early": 400, "middle": 200, "late": 400}
    (book := tmp_path / "book.txt").write_text(
        " ".join(f"{part} {n}" for part, count in parts.items() for n in range(count))
    )
    referee("golden", challenge.path, "--texts", book, expect=0)
    decode = Tokenizer.from_file(str(tiny_model / "tokenizer.json")).decode
    prompts = " ".join(decode(case.prompt_tokens) for case in golden_of(challenge).cases)
    assert [part for part in parts if part in prompts] == ["early", "middle", "late"]


def with_model_file(challenge, tiny_model, name, content):
    model = shutil.copytree(tiny_model, challenge.path.parent / "model")
    (model / name).write_text(content)
    update_settings(challenge.path, model={"path": str(model), "sha256": None})


def test_a_conversation_that_the_chat_template_refuses_is_left_out(drafting, tiny_model, tmp_path):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No system') }}{% endif %}"
    with_model_file(drafting, tiny_model, "chat_template.jinja", refusal + tiny.CHAT_TEMPLATE)
    rows = [
        {"prompt": "Why?"},
        {"id": "ruled", "system": "Hush", "prompt": "Who?"},
        {"prompt": "How?"},
    ]
    (file := tmp_path / "own.json").write_text(json.dumps(rows))
    stderr = referee("golden", drafting.path, "--texts", file, expect=0).stderr
    assert "Refused by the model's chat template (1): 'ruled'" in stderr
    assert [
        case["name"]
        for case in json.loads((drafting.path / "public/golden.json").read_text())["cases"]
    ] == ["c1", "c3"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("chat_template.jinja", "{{ raise_exception('Never') }}", "TemplateError: Never"),
        ("tokenizer.json", "{}", "tokenizer cannot be loaded"),
    ],
)
def test_a_tokenizer_that_fails_is_the_models_fault(drafting, tiny_model, name, content, cause):
    with_model_file(drafting, tiny_model, name, content)
    stderr = referee("golden", drafting.path, expect=2).stderr
    assert cause in stderr
    assert "disk space" not in stderr
