"""Builds a miniature with transformers, in the Hub's layout, which mlx-lm reads too."""

import copy
import dataclasses
import importlib
import json
import math
import re
import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from mlx_referee.worker.miniatures.defaults import with_aliases
from mlx_referee.worker.miniatures.keys import ConfigKeys
from mlx_referee.worker.miniatures.mxfp4 import packed_in_mxfp4
from mlx_referee.worker.miniatures.rope import with_older_spelling
from mlx_referee.worker.miniatures.tables import ArchitectureFacts, Config, rules
from mlx_referee.worker.miniatures.weights import Floats, Weights, WeightSlot, draw_weights


def architectures() -> list[str]:
    return sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def resolve(model_type: str) -> str:
    return model_type


def config_keys(model_type: str, config: Config | None) -> ConfigKeys:
    """Give what either library reads, so that no default of one stays large for the other."""
    of_mlx_lm = _keys_of_mlx_lm(model_type, config)
    if config is not None:
        return _joined(with_aliases(_parsed(config)), of_mlx_lm)
    text = of_mlx_lm.text or of_mlx_lm
    usual = rules("usual") | dict.fromkeys(rules("keys")["may_be_null"])
    keys = dataclasses.replace(text, required=[key for key in text.required if key in usual])
    is_wrapper = "text_config" in AutoConfig.for_model(model_type).sub_configs
    return ConfigKeys(text=keys) if is_wrapper else keys


def write(config: Config, facts: ArchitectureFacts, out: Path, seed: int) -> None:
    import torch
    from safetensors.torch import save_file
    from transformers import AutoModelForCausalLM

    from mlx_referee.worker.engines.transformers_completions.library import dtype_argument

    config = {key: value for key, value in config.items() if key != "quantization"}
    in_float32 = dtype_argument(torch.float32)
    model = AutoModelForCausalLM.from_config(_parsed(config), **in_float32).eval()

    def fill(weights: Weights) -> None:
        tensors = model.state_dict()
        for name, values in weights.items():
            tensors[name].copy_(torch.as_tensor(values))

    def plain_pass(weights: Weights, tokens: list[int]) -> Floats:
        fill(weights)
        logits: Floats = model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()
        return logits

    with torch.no_grad():
        fill(draw_weights(_slots(model), facts.weights, seed, plain_pass))
    tensors = _as_on_the_hub(model.to(getattr(torch, config["dtype"])), facts)
    save_file(tensors, out / "model.safetensors", metadata={"format": "pt"})
    if facts.mxfp4 is not None:
        config["quantization_config"] = {"quant_method": "mxfp4", "dequantize": True}
    config["architectures"] = [type(model).__name__]
    (out / "config.json").write_text(json.dumps(_for_both_libraries(config), indent=2))


def _parsed(config: Config) -> Any:
    return AutoConfig.for_model(**copy.deepcopy(config))


def _keys_of_mlx_lm(model_type: str, config: Config | None) -> ConfigKeys:
    try:
        types = importlib.import_module(f"{__package__}.mlx_lm_types")
        keys: ConfigKeys = types.config_keys(model_type, config)
    except (ImportError, SystemExit, ValueError):  # then only transformers will read it
        return ConfigKeys()
    return keys


def _joined(parsed: Config, of_mlx_lm: ConfigKeys) -> ConfigKeys:
    defaults = of_mlx_lm.defaults | parsed
    if not isinstance(parsed.get("text_config"), dict):
        return ConfigKeys(defaults=defaults)
    text = _joined(parsed["text_config"], of_mlx_lm.text or ConfigKeys())
    return ConfigKeys(defaults=defaults, text=text)


def _for_both_libraries(config: Config) -> Config:
    """State what transformers has understood, in the spellings that mlx-lm reads too."""
    understood = with_aliases(_parsed(config))
    keys = _keys_of_mlx_lm(config["model_type"], config)
    stated = with_older_spelling(understood, keys) | config
    if "head_dim" in keys.missing_from(stated):
        stated["head_dim"] = stated["hidden_size"] // stated["num_attention_heads"]
    if isinstance(understood.get("text_config"), dict):
        text = with_older_spelling(understood["text_config"], keys.text or keys)
        stated["text_config"] = text | config.get("text_config", {})
    return stated


def _slots(model: Any) -> list[WeightSlot]:
    import torch

    modules = dict(model.named_modules())
    by_address = {}  # tied weights share one
    for name, value in model.state_dict().items():
        if not value.is_floating_point() or value.data_ptr() in by_address:
            continue
        module = modules[name.rpartition(".")[0]]
        by_address[value.data_ptr()] = WeightSlot(
            name=name,
            shape=tuple(value.shape),
            inputs=_inputs(module, tuple(value.shape)),
            is_embedding=isinstance(module, torch.nn.Embedding),
            norm_offset=_norm_offset(module) if name.endswith(".weight") else 0.0,
        )
    return list(by_address.values())


def _inputs(module: Any, shape: tuple[int, ...]) -> int:
    kind = type(module).__name__
    if kind == "Conv1D" or getattr(module, "is_transposed", False):
        return math.prod(shape[-2:-1])
    return math.prod(shape[1:] if "Conv" in kind else shape[-1:])


def _norm_offset(module: Any) -> float:
    """Find what a norm multiplies by when its weight is zero. This spoils the module."""
    import torch

    if "Norm" not in type(module).__name__:
        return 0.0
    module.weight.zero_()
    signs = 1.0 - 2.0 * (torch.arange(module.weight.shape[-1]) % 2)
    try:
        return round(float(module(signs[None, None]).flatten()[0]), 3)
    except (AttributeError, RuntimeError, TypeError, ValueError):  # it takes a gate, or a shape
        return 0.0


def _as_on_the_hub(model: Any, facts: ArchitectureFacts) -> dict[str, Any]:
    import torch
    from safetensors.torch import load

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        saved = load(Path(folder, "model.safetensors").read_bytes())
    tensors = {}
    for name, tensor in saved.items():
        for pattern, replacement in facts.renamed.items():
            name = re.sub(pattern, replacement, name)
        if facts.mxfp4 is not None and re.fullmatch(facts.mxfp4, name):
            packed = packed_in_mxfp4(name, tensor.float().numpy())
            tensors.update({key: torch.from_numpy(value) for key, value in packed.items()})
        else:
            tensors[name] = tensor
    return tensors
