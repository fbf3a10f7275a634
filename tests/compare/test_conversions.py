"""`--head-model`: whole comparisons, what a converter may lose, and the grade's own arithmetic."""

import json
import shutil

import numpy as np
import pytest

from mlx_referee.compare.quality.figures import make_grade, quality_of
from mlx_referee.completions import EngineSetup
from mlx_referee.formats.comparison import ModelRecord
from mlx_referee.worker.grading import grade_rows, write_rows
from support import tiny
from support.challenges import referee
from support.comparing import DRIFTS, compare, write_engine, write_library
from support.direct_grade import direct_grade
from support.installed_mlx_lm import completer_of

SCALED_BY_ITS_CONFIG = """
import json

def load(weights, context):
    scale = json.loads((weights / "config.json").read_text()).get("scale", 1)
    runtime = Runtime()
    runtime.begin = runtime.step = lambda tokens: scale * bigram.logits(tokens)
    return runtime
"""


def changed_copy(model, folder, **settings_by_file):
    shutil.copytree(model, folder)
    for name, settings in settings_by_file.items():
        file = folder / f"{name}.json"
        old = json.loads(file.read_text()) if file.exists() else {}
        file.write_text(json.dumps(old | settings))
    return folder


def test_each_conversion_is_graded_and_held_to_the_originals_tokenizer(tiny_model, tmp_path):
    original = changed_copy(tiny_model, tmp_path / "m", generation_config={"eos_token_id": [1, 7]})
    honest = changed_copy(
        tiny_model,
        tmp_path / "m-honest",
        config={"scale": 1.01, "eos_token_id": [7, 1]},
        tokenizer_config={"chat_template": None},
    )
    (honest / "chat_template.jinja").write_text(tiny.CHAT_TEMPLATE + "{# moved #}")
    careless = changed_copy(
        tiny_model,
        tmp_path / "m-careless",
        tokenizer={"post_processor": None},
        tokenizer_config={"chat_template": None},
    )
    library = write_library(tmp_path / "library")
    engine = write_engine(tmp_path / "engine", SCALED_BY_ITS_CONFIG)
    flags = ("--engine", engine, "--model", original, "--head-model", honest, careless)
    more = ("--max-kl", 0.01, "--no-timing", "--check", "plain-pass")
    result = compare(library, library, *flags, *more, out=tmp_path / "out", expect=1)

    of_honest, of_careless = result.report["quality"]
    assert (of_honest["model"], of_honest["head_model"]) == (str(original), str(honest))
    assert 1e-5 < of_honest["kl"] < 0.001
    assert (of_honest["top1_agreement"], of_careless["kl"]) == (1, 0)
    changes = [
        {each["check"] for each in model["findings"] if each["verdict"] == "changed"}
        for model in result.report["models"]
    ]
    assert changes == [{"plain-pass"}, {"template", "special-tokens", "stop-tokens"}]
    assert "It fails template, special-tokens and stop-tokens." in result.text
    table = (tmp_path / "out/compare.md").read_text()
    assert "| close enough |\n| `m-careless`" in table
    assert (tmp_path / "out/quality.svg").exists()


def test_a_change_of_code_is_graded_and_can_pass_under_a_limit(tiny_model, tmp_path):
    sides = write_library(tmp_path / "base"), write_library(tmp_path / "head", DRIFTS)
    flags = ("--engine", write_engine(tmp_path / "engine"), "--model", tiny_model, "--no-timing")
    more = ("--check", "plain-pass", "--max-kl", "1e-2")
    result = compare(*sides, *flags, *more, out=tmp_path / "out", expect=0)
    assert "Passed: HEAD is close enough" in result.text
    assert result.report["same_model"] is False
    assert result.report["quality"][0]["tokens"] >= 2000


def test_another_vocabulary_is_refused(tiny_model, tmp_path):
    words = json.loads((tiny_model / "tokenizer.json").read_text())["model"]
    words["vocab"] |= {"a": words["vocab"]["b"], "b": words["vocab"]["a"]}
    other = changed_copy(tiny_model, tmp_path / "other", tokenizer={"model": words})
    result = referee("compare", "--model", tiny_model, "--head-model", other, expect=2)
    assert "its vocabulary is another model's. 2 of the 512 tokens" in " ".join(result.text.split())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--model", "a/b", "c/d", "--head-model", "e/f"), "conversions of one real model"),
        (("--model", "mini:llama", "--head-model", "e/f"), "conversions of one real model"),
        (("--model", "a/b", "--head-model", "e/f", "--bisect"), "differ only in code"),
        (("--model", "a/b", "--max-kl", "5%"), "must be nats"),
        (("--model", "a/b", "--max-kl", "nan"), "must be nats"),
    ],
)
def test_a_mistake_is_refused_before_any_work(flags, message):
    assert message in referee("compare", *flags, expect=2).text


def test_the_grade_of_mlx_lms_decoding_is_that_of_a_direct_calculation(tiny_model, tmp_path):
    from mlx_lm import convert

    quantised = tmp_path / "6bit"
    convert(str(tiny_model), str(quantised), quantize=True, q_bits=6)
    texts = np.random.default_rng(0).integers(tiny.VOCABULARY, size=(8, 20)).tolist()
    base = completer_of(tiny_model, tmp_path)
    head = completer_of(quantised, tmp_path)
    head.dequantise()
    grades = []
    for text in texts:
        write_rows(base.read_logits(text, 3), tmp_path / "rows")
        grades.append(list(grade_rows(head.decode_logits(text, 3), tmp_path / "rows", text[3:])))
    grade = make_grade(grades, 3, base_bytes=1, head_bytes=1)
    quality = quality_of(ModelRecord(model="", grade=grade), None)
    direct = direct_grade(tiny_model, quantised, texts, 3)
    assert {name: getattr(quality, name) for name in direct} == pytest.approx(direct, rel=2e-3)


def test_a_quantised_cache_counts_from_where_it_starts(tmp_path):
    text = np.random.default_rng(0).integers(tiny.VOCABULARY, size=550).tolist()
    model = completer_of(tiny.write_quantised_model(tmp_path / "m", "qwen3", 1024), tmp_path)
    model.dequantise()
    write_rows(model.read_logits(text, 500), tmp_path / "rows")  # which takes two chunks
    options = {"kv_bits": 4, "kv_group_size": 32, "quantized_kv_start": 520}
    model.set_up(EngineSetup(options=options))
    grades = list(grade_rows(model.decode_logits(text, 500), tmp_path / "rows", text[500:]))
    assert max(each.kl for each in grades[:21]) < 1e-8
    assert np.mean([each.kl for each in grades[21:]]) > 1e-4


def test_a_reference_that_keeps_its_16_bits_still_computes_in_float32(tiny_model, tmp_path):
    import mlx.core as mx
    from mlx_lm import convert

    convert(str(tiny_model), str(tmp_path / "16"), dtype="bfloat16")
    logits = []
    held = []
    for widens_weights in (True, False):
        before = mx.get_active_memory()
        model = completer_of(tmp_path / "16", tmp_path, widens_weights)
        held.append(mx.get_active_memory() - before)
        assert model.traits().float_type == "float32"
        logits.append(np.array(list(model.read_logits(range(40), 1))))
        del model
    assert np.abs(logits[0] - logits[1]).max() < 1e-4
    assert held[1] < 0.7 * held[0]
