"""Shrinks a config by the names of its keys. rules.toml has the names and the sizes."""

import re
from typing import Any

from mlx_referee.worker.miniatures.keys import ConfigKeys
from mlx_referee.worker.miniatures.layers import with_few_layers
from mlx_referee.worker.miniatures.rope import with_fitted_frequencies
from mlx_referee.worker.miniatures.tables import ArchitectureFacts, Config, first_match, rules

SHORTEST_CONTEXT = 4096


def shrink(config: Config, keys: ConfigKeys, facts: ArchitectureFacts) -> Config:
    """Shrink a config, and those within it. A default is written out only if it has to shrink."""
    whole = keys.defaults | config
    small = _narrowed(with_few_layers(whole, facts.fixed_period), facts.sizes)
    small.update(_heads(whole, small, facts.sizes))
    small = with_fitted_frequencies(small)
    if small.get("qk_head_dim"):
        small["qk_head_dim"] = small["qk_nope_head_dim"] + small["qk_rope_head_dim"]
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
        return value if key == "quantization" else _narrowed(value, sizes | sizes.get(key, {}))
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
