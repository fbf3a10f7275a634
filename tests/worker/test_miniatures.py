import inspect
import json
import sys

import mlx.core as mx
import mlx_lm.models
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models import qwen3
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model

from mlx_referee.compare.checks.small_tokenizers import write_small_tokenizer
from mlx_referee.worker.miniatures import MiniatureError, architectures, write_miniature

TOKENS = np.random.default_rng(0).integers(3, 512, 48).tolist()
VARIED = ["llama", "phi3", "gemma3", "gemma4_text", "gpt_oss", "qwen3_moe", "qwen3_5", "deepseek_v3", "llama4", "lfm2_moe", "mamba2", "gpt2"]  # fmt: skip

REAL = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [30, 31],
    "norm_topk_prob": True,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "vocab_size": 1000,
    "eos_token_id": [998, 999],
    "image_token_id": 997,
    "torch_dtype": "float16",
}


def make(out, model_type, config=None, *, vocabulary=512, seed=0, library="mlx-lm"):
    out.mkdir(exist_ok=True)
    write_miniature(
        library=library,
        model_type=model_type,
        config=config,
        vocabulary=vocabulary,
        out=out,
        seed=seed,
    )
    return json.loads((out / "config.json").read_text())


def in_float32(folder):
    model = load_model(folder)[0]
    model.set_dtype(mx.float32)
    return model


def logits(model, tokens, cache=None):
    return np.array(model(mx.array([tokens]), cache=cache)[0].astype(mx.float32))


def distance(first, second):
    return (first - second).std(axis=-1)


@pytest.mark.parametrize("model_type", VARIED)
def test_a_miniature_heeds_its_context_and_decodes_as_its_plain_pass(model_type, tmp_path):
    make(tmp_path, model_type)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors"]
    assert (tmp_path / "model.safetensors").stat().st_size < 5e6
    model = in_float32(tmp_path)
    plain = logits(model, TOKENS)
    assert 2 < plain.std(axis=-1).mean() < 3
    assert (plain.argmax(axis=-1) == TOKENS).mean() < 0.2

    changed = logits(model, [*TOKENS[:20], 3, *TOKENS[21:]])
    assert distance(changed, plain)[38:43].mean() > 0.03

    cache = make_prompt_cache(model)
    logits(model, TOKENS[:40], cache)
    decoded = np.concatenate([logits(model, [token], cache) for token in TOKENS[40:]])
    assert distance(decoded, plain[40:]).max() < 2e-5


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "qwen3_5"])
def test_bfloat16_stays_near_float32(model_type, tmp_path):
    assert make(tmp_path, model_type)["dtype"] == "bfloat16"
    rounded = logits(load_model(tmp_path)[0], TOKENS)
    assert 0 < distance(rounded, logits(in_float32(tmp_path), TOKENS)).mean() < 0.05


@pytest.mark.parametrize("model_type", ["gpt_oss", "lfm2_moe", "qwen3_5"])
def test_every_vector_matters(model_type, tmp_path):
    make(tmp_path, model_type)
    model = in_float32(tmp_path)
    plain = logits(model, TOKENS[:24])
    for name, value in tree_flatten(model.parameters()):
        if value.ndim == 1:
            neutral = mx.full(value.shape, float("norm" in name))
            model.load_weights([(name, neutral)], strict=False)
            assert distance(logits(model, TOKENS[:24]), plain).max() > 0.002, name
            model.load_weights([(name, value)], strict=False)


def test_a_real_config_keeps_its_kinds_of_layer_its_type_and_its_tokens(tmp_path):
    config = make(tmp_path, "qwen3_moe", REAL, vocabulary=None)
    model = load_model(tmp_path)[0]
    assert [type(layer.mlp).__name__ for layer in model.layers] == ["Qwen3MoeSparseMoeBlock", "MLP"]
    assert model.lm_head.weight.dtype == mx.float16
    assert model.lm_head.weight.shape == (1000, 128)
    assert config["eos_token_id"] == [998, 999]
    assert config["num_attention_heads"] > config["num_key_value_heads"] > 1
    assert config["num_experts"] > config["num_experts_per_tok"] > 1
    assert config["max_position_embeddings"] == 4096


def test_a_smaller_vocabulary_holds_every_token_of_the_config(tmp_path):
    config = make(tmp_path, "qwen3_moe", REAL)
    assert [config[f"{name}_token_id"] for name in ("pad", "bos", "eos")] == [0, 1, 2]
    assert 2 < config["image_token_id"] < config["vocab_size"] == 512


def test_defaults_that_a_config_leaves_to_the_library_are_shrunk_too(tmp_path):
    text = {"model_type": "gemma3_text", "num_hidden_layers": 34, "sliding_window": 1024}
    make(tmp_path, "gemma3", {"text_config": text})
    caches = make_prompt_cache(load_model(tmp_path)[0])
    assert [getattr(cache, "max_size", None) for cache in caches] == [24, None]


def test_layers_with_two_periods_keep_each_combination(tmp_path):
    make(tmp_path, "jamba")
    layers = load_model(tmp_path)[0].layers
    kinds = [(layer.is_attn, "router" in layer.feed_forward) for layer in layers]
    assert kinds == [(False, False), (False, True), (True, False)]


def test_longrope_keeps_two_sets_of_factors(tmp_path):
    scaling = make(tmp_path, "phi3")["rope_scaling"]
    assert len(scaling["short_factor"]) == len(scaling["long_factor"]) == 16
    assert scaling["short_factor"] != scaling["long_factor"]


def test_only_mlx_quantisation_is_kept(tmp_path):
    make(tmp_path / "mlx", "qwen3_moe", REAL | {"quantization": {"group_size": 64, "bits": 4}})
    assert load_model(tmp_path / "mlx")[0].lm_head.bits == 4
    make(tmp_path / "awq", "qwen3_moe", REAL | {"quantization_config": {"quant_method": "awq"}})
    assert load_model(tmp_path / "awq")[0].lm_head.weight.dtype == mx.float16


def test_the_seed_decides_the_weights(tmp_path):
    for name, seed in (("first", 1), ("again", 1), ("other", 2)):
        make(tmp_path / name, "qwen3", seed=seed)
    stored = {path.parent.name: path.read_bytes() for path in tmp_path.glob("*/*.safetensors")}
    assert stored["first"] == stored["again"] != stored["other"]


def add_architecture(monkeypatch, tmp_path, source):
    (tmp_path / "novel.py").write_text(source)
    monkeypatch.setattr(mlx_lm.models, "__path__", [*mlx_lm.models.__path__, str(tmp_path)])
    monkeypatch.setitem(sys.modules, "mlx_lm.models.novel", None)  # so that it is forgotten later
    del sys.modules["mlx_lm.models.novel"]


def test_an_architecture_that_no_table_knows_is_made_by_the_general_rules(monkeypatch, tmp_path):
    add_architecture(monkeypatch, tmp_path, inspect.getsource(qwen3))
    make(tmp_path / "out", "novel")
    assert 2 < logits(in_float32(tmp_path / "out"), TOKENS).std(axis=-1).mean() < 3


def test_an_import_that_exits_is_an_error(monkeypatch, tmp_path):
    add_architecture(monkeypatch, tmp_path, "raise SystemExit(1)\nclass Model: ...")
    with pytest.raises(MiniatureError, match="tried to exit the process"):
        make(tmp_path / "out", "novel")


@pytest.mark.parametrize(
    ("model_type", "config", "message"),
    [
        ("qwen3moe", None, "the nearest are qwen3_moe"),
        (
            "qwen3",
            {"hidden_size": 1024},
            r"lacks num_hidden_layers.*`mini:` a folder.*config\.json",
        ),
        ("phi3small", None, "needs a vocabulary of 100,352"),
    ],
)
def test_an_error_names_its_cause(model_type, config, message, tmp_path):
    with pytest.raises(MiniatureError, match=message):
        make(tmp_path, model_type, config)


def test_architectures_are_models_and_not_helpers():
    found = architectures("mlx-lm")
    assert {"llama", "olmo", "solar_open"} <= set(found)
    assert {"base", "cache", "rope_utils"}.isdisjoint(found)
    assert "gemma3_text" in architectures("transformers")


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "qwen3_moe", "qwen3_5", "llama4"])
def test_both_libraries_read_one_model_in_a_miniature_of_transformers(model_type, tmp_path):
    torch = pytest.importorskip("torch")
    from transformers import AutoModelForCausalLM

    make(tmp_path, model_type, library="transformers")
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    expected = model(torch.tensor([TOKENS])).logits[0].detach().numpy()
    assert distance(logits(in_float32(tmp_path), TOKENS), expected).max() < 1e-4


@pytest.mark.parametrize("model_type", ["gear", "muse_spark"])
def test_a_config_that_transformers_refuses_does_not_stop_the_tokenizer(model_type, tmp_path):
    make(tmp_path, model_type)
    write_small_tokenizer(tmp_path)
    _, tokenizer = mlx_lm.load(str(tmp_path))
    assert tokenizer.decode(tokenizer.encode("hello", add_special_tokens=False)) == "hello"
