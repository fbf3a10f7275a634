"""Shrinks a config by the names of its keys. rules.toml has the names and the sizes."""

import re
from typing import Any

from mlx_referee.worker.miniatures.defaults import ConfigKeys
from mlx_referee.worker.miniatures.layers import with_few_layers
from mlx_referee.worker.miniatures.tables import ArchitectureFacts, Config, first_match, rules

SHORTEST_CONTEXT = 4096


def shrink(config: Config, keys: ConfigKeys, facts: ArchitectureFacts) -> Config:
    """Shrink a config, and those within it. A default is written out only if it has to shrink."""
    whole = keys.defaults | config
    small = _narrowed(with_few_layers(whole, facts.fixed_period), facts.sizes)
    small.update(_heads(whole, small, facts.sizes))
    small = _with_fitted_rope(small, _head_size(small) / _head_size(whole))
    for key, value in config.items():
        if key == "text_config" and isinstance(value, dict):
            small[key] = shrink(value, keys.text or ConfigKeys(), facts)
        elif key in rules("keys")["towers"] and isinstance(value, dict):
            small[key] = shrink(value, ConfigKeys(), ArchitectureFacts())
    return {key: value for key, value in small.items() if key in config or value != whole.get(key)}


def _narrowed(config: Config, sizes: Config) -> Config:
    return {key: _narrowed_value(key, value, sizes) for key, value in config.items()}


def _narrowed_value(key: str, value: Any, sizes: Config) -> Any:
    if isinstance(value, dict):
        return value if key == "quantization" else _narrowed(value, sizes)
    if isinstance(value, list):
        return [_narrowed_value(key, each, sizes) for each in value]
    if type(value) not in (int, float) or value <= 0:
        return value
    if key in sizes:
        return sizes[key]
    if re.fullmatch(rules("keys")["context"], key):
        return max(value, SHORTEST_CONTEXT)
    if (most := first_match(rules("at_most"), key)) is not None:
        return min(value, most)
    size = first_match(rules("exactly"), key)
    return value if size is None else size


def _heads(whole: Config, small: Config, sizes: Config) -> Config:
    """Keep attention of its kind: a key for each head, for each group, or one for all."""
    changes = {}
    for key, query_keys in rules("key_heads").items():
        query_key = next((each for each in query_keys if whole.get(each)), None)
        if key in sizes or query_key is None or type(whole.get(key)) is not int:
            continue
        if whole[key] == whole[query_key]:
            changes[key] = small[query_key]
        else:
            changes[key] = min(whole[key], max(1, small[query_key] // 2))
    return changes


def _head_size(config: Config) -> float:
    """Give the width of the part of a head that RoPE may turn."""
    for key in ("qk_rope_head_dim", "head_dim"):
        if config.get(key):
            return float(config[key])
    width = config.get("hidden_size") or config.get("n_embd") or 1
    heads = config.get("num_attention_heads") or config.get("n_head") or 1
    return width / heads


def _with_fitted_rope(config: Config, ratio: float) -> Config:
    """Fit whatever has a value for each of RoPE's frequencies to the narrower head."""
    fitted = dict(config)
    if config.get("qk_head_dim"):
        fitted["qk_head_dim"] = config["qk_nope_head_dim"] + config["qk_rope_head_dim"]
    for key in ("rope_scaling", "rope_parameters"):
        if not isinstance(config.get(key), dict):
            continue
        rope = dict(config[key])
        share = rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1
        frequencies = int(_head_size(config) * share) // 2
        for name in ("short_factor", "long_factor"):
            if isinstance(rope.get(name), list):
                rope[name] = _resampled(rope[name], frequencies)
        if rope.get("mrope_section"):
            rest = [max(1, int(section * ratio)) for section in rope["mrope_section"][1:]]
            rope["mrope_section"] = [frequencies - sum(rest), *rest]
        fitted[key] = rope
    return fitted


def _resampled(values: list[float], length: int) -> list[float]:
    return [values[place * len(values) // length] for place in range(length)]
