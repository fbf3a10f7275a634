"""Keeps RoPE's settings true to the size of a head, and in both of their spellings.

Transformers 5 writes `rope_parameters`. Most checkpoints, and most of mlx-lm's architectures, have
`rope_theta` and `rope_scaling`. A reader ignores the spelling that it does not know.
"""

from mlx_referee.worker.miniatures.keys import ConfigKeys
from mlx_referee.worker.miniatures.tables import Config

_APART_FROM_SCALING = ("rope_theta", "partial_rotary_factor")


def with_older_spelling(config: Config, keys: ConfigKeys) -> Config:
    """Add the older keys that say what `rope_parameters` says, for the reader of `keys`."""
    parameters = config.get("rope_parameters")
    if not parameters:
        return config
    older: Config = {}
    if _is_by_layer_type(parameters):
        # Transformers may take a `rope_scaling` for the whole table, so add none without need.
        if keys.reads("rope_parameters") or not keys.reads("rope_theta"):
            return config
        sliding = parameters.get("sliding_attention") or {}
        if "rope_theta" in sliding:
            older["rope_local_base_freq"] = sliding["rope_theta"]
        parameters = parameters.get("full_attention") or {}
    scaling = dict(parameters)
    for key in _APART_FROM_SCALING:
        if key in scaling:
            older[key] = scaling.pop(key)
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    if kind != "default":
        older["rope_scaling"] = scaling | {"type": kind, "rope_type": kind}
    return older | config


def with_newer_spelling(config: Config) -> Config:
    """Make `rope_parameters`, where the config has it, say what the older keys say."""
    parameters = config.get("rope_parameters")
    if not parameters:
        return config
    newer = dict(config.get("rope_scaling") or {})
    if "type" in newer:
        newer["rope_type"] = newer["type"]
    for key in _APART_FROM_SCALING:
        if key in config:
            newer[key] = config[key]
    if not _is_by_layer_type(parameters):
        return config | {"rope_parameters": parameters | newer}
    if not parameters.get("full_attention"):
        return config
    full = parameters["full_attention"] | newer
    return config | {"rope_parameters": parameters | {"full_attention": full}}


def with_fitted_frequencies(config: Config) -> Config:
    """Fit whatever has a value for each of RoPE's frequencies to the size of the config's heads."""
    fitted = dict(config)
    for key in ("rope_scaling", "rope_parameters"):
        if not isinstance(config.get(key), dict):
            continue
        rope = dict(config[key])
        share = rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1
        frequencies = int(_head_size(config) * share) // 2
        for name in ("short_factor", "long_factor"):
            if isinstance(rope.get(name), list):
                rope[name] = _resampled(rope[name], frequencies)
        if sections := rope.get("mrope_section"):
            rest = [section * frequencies // sum(sections) for section in sections[1:]]
            rope["mrope_section"] = [frequencies - sum(rest), *rest]
        fitted[key] = rope
    return fitted


def _head_size(config: Config) -> int:
    """Give the width of the part of a head that RoPE may turn."""
    for key in ("qk_rope_head_dim", "head_dim"):
        if config.get(key):
            return int(config[key])
    return int(config.get("hidden_size", 0) // config.get("num_attention_heads", 1))


def _resampled(values: list[float], length: int) -> list[float]:
    return [values[place * len(values) // length] for place in range(length)]


def _is_by_layer_type(parameters: Config) -> bool:
    return any(isinstance(value, dict) for value in parameters.values())
