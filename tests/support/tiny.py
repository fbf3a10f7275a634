"""A seeded two-layer Llama with a real tokenizer. mlx-lm loads it like any other."""

import importlib
import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from mlx_referee.storage.bundled import EXAMPLES

WIDTH, INNER, VOCABULARY = 64, 128, 512
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


def write_model(folder, seed=0, context=1024):
    folder.mkdir(parents=True)
    config = {
        "model_type": "llama",
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": context,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000,
        "tie_word_embeddings": False,
        "vocab_size": VOCABULARY,
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_file(_weights(np.random.default_rng(seed)), folder / "model.safetensors")
    _write_tokenizer(folder)
    return folder


_SHARED = {
    "hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 1, "head_dim": 32, "rms_norm_eps": 1e-5, "rope_theta": 10000,
    "tie_word_embeddings": True, "vocab_size": VOCABULARY, "sliding_window": 8,
}  # fmt: skip
ARCHITECTURES = {
    "qwen3": {},
    "qwen3_5": {
        "full_attention_interval": 2, "linear_num_value_heads": 2, "linear_num_key_heads": 1,
        "linear_key_head_dim": 32, "linear_value_head_dim": 32,
    },
    "gemma3_text": {"sliding_window_pattern": 2},
    "gemma4_text": {
        "sliding_window_pattern": 2, "global_head_dim": 32, "num_kv_shared_layers": 0,
        "vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 32,
    },
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "lfm2": {
        "norm_eps": 1e-5, "conv_bias": False, "conv_L_cache": 3, "block_dim": WIDTH,
        "block_multiple_of": 32, "block_ffn_dim_multiplier": 1, "block_auto_adjust_ff_dim": False,
        "full_attn_idxs": [1],
    },
    "mamba2": {
        "num_heads": 4, "state_size": 32, "layer_norm_epsilon": 1e-5, "conv_kernel": 4, "n_groups": 1,
        "use_bias": False, "use_conv_bias": True, "time_step_limit": [0.0, 100.0], "time_step_rank": 4,
    },
    "falcon_h1": {"mamba_d_head": 32, "mamba_d_ssm": 64, "mamba_d_state": 32, "mamba_n_heads": 2},
}  # fmt: skip


def write_quantised_model(folder, architecture, context):
    """A seeded 4-bit model in bfloat16 and two shards, from mlx-lm's own class."""
    import mlx.core as mx
    from mlx.nn import quantize
    from mlx.utils import tree_flatten

    config = _SHARED | ARCHITECTURES[architecture]
    config |= {"model_type": architecture, "max_position_embeddings": context}
    config["quantization"] = {"group_size": 32, "bits": 4}
    module = importlib.import_module(f"mlx_lm.models.{architecture}")
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict(config))
    model.set_dtype(mx.bfloat16)
    quantize(model, **config["quantization"])
    folder.mkdir(parents=True)
    weights = tree_flatten(model.parameters())
    for shard in range(2):
        name = f"model-0000{shard + 1}-of-00002.safetensors"
        mx.save_safetensors(str(folder / name), dict(weights[shard::2]))
    (folder / "config.json").write_text(json.dumps(config))
    _write_tokenizer(folder)
    return folder


def _weights(random):
    def matrix(rows, columns, gain=1.0):
        return (random.normal(size=(rows, columns)) * gain / columns**0.5).astype(np.float32)

    weights = {
        "model.embed_tokens.weight": matrix(VOCABULARY, WIDTH, gain=8),
        "model.norm.weight": np.ones(WIDTH, np.float32),
        "lm_head.weight": matrix(VOCABULARY, WIDTH, gain=3),
    }
    for layer in range(2):
        parts = {
            "input_layernorm": np.ones(WIDTH, np.float32),
            "post_attention_layernorm": np.ones(WIDTH, np.float32),
            "self_attn.q_proj": matrix(WIDTH, WIDTH, gain=2),
            "self_attn.k_proj": matrix(WIDTH // 2, WIDTH, gain=2),
            "self_attn.v_proj": matrix(WIDTH // 2, WIDTH, gain=2),
            "self_attn.o_proj": matrix(WIDTH, WIDTH),
            "mlp.gate_proj": matrix(INNER, WIDTH),
            "mlp.up_proj": matrix(INNER, WIDTH),
            "mlp.down_proj": matrix(WIDTH, INNER),
        }
        weights |= {f"model.layers.{layer}.{name}.weight": part for name, part in parts.items()}
    return weights


def _write_tokenizer(folder):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train(sorted(map(str, (EXAMPLES / "dense/public/texts").iterdir())), trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
