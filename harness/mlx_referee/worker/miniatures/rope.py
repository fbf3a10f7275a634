"""Translates between the two spellings of RoPE's settings.

Transformers 5 writes `rope_parameters`. Most checkpoints, and most of mlx-lm's architectures, have
`rope_theta` and `rope_scaling`. A reader ignores the spelling that it does not know.
"""

from mlx_referee.worker.miniatures.tables import Config

_APART_FROM_SCALING = ("rope_theta", "partial_rotary_factor")


def with_older_spelling(config: Config) -> Config:
    """Add the older keys that say what `rope_parameters` says."""
    parameters = config.get("rope_parameters")
    if not parameters:
        return config
    older: Config = {}
    if _is_by_layer_type(parameters):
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


def _is_by_layer_type(parameters: Config) -> bool:
    return any(isinstance(value, dict) for value in parameters.values())
