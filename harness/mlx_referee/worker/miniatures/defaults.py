"""Makes up a full-sized config for a model type, like those of its real checkpoints."""

import copy
import json
from typing import Any

from mlx_referee.worker.miniatures.keys import ConfigKeys
from mlx_referee.worker.miniatures.rope import (
    with_fitted_frequencies,
    with_newer_spelling,
    with_older_spelling,
)
from mlx_referee.worker.miniatures.tables import ArchitectureFacts, Config, rules


def default_config(model_type: str, facts: ArchitectureFacts, keys: ConfigKeys) -> Config:
    found = _transformers_defaults(facts.like or model_type)
    text = found.get("text_config") or found
    if keys.text is None:
        return _completed(text, facts, keys) | {"model_type": model_type}
    if facts.text is not None:
        text = _transformers_defaults(facts.text) | {"model_type": facts.text}
    text = _completed({"model_type": model_type} | text, facts, keys.text)
    outer = {"model_type": model_type, "text_config": text}
    if "tie_word_embeddings" in text:
        outer["tie_word_embeddings"] = text["tie_word_embeddings"]
    return outer


def _completed(found: Config, facts: ArchitectureFacts, keys: ConfigKeys) -> Config:
    config = with_older_spelling(found, keys)
    usual = rules("usual")
    for key in keys.required:
        if key in usual and config.get(key) is None:
            config[key] = copy.copy(usual[key])
    known = keys.defaults | config
    for key, value in rules("usual_when_unset").items():
        if key in known and not known[key]:
            config[key] = value
    config.update(_grouped_queries(keys.defaults | config))
    config.update(facts.settings)
    for key in facts.without:
        config.pop(key, None)
    for key in keys.required:
        if key in rules("keys")["may_be_null"]:
            config.setdefault(key, None)
    return with_fitted_frequencies(with_newer_spelling(config))


def _grouped_queries(config: Config) -> Config:
    """Most checkpoints group their queries, though many a default config does not."""
    heads = config.get("num_attention_heads")
    if not heads or "num_key_value_heads" not in config or "kv_lora_rank" in config:
        return {}
    if config["num_key_value_heads"] not in (None, heads):
        return {}
    return {"num_key_value_heads": heads // 2}


def _transformers_defaults(model_type: str) -> Config:
    try:
        from transformers import CONFIG_MAPPING

        made = CONFIG_MAPPING[model_type]()
        return with_aliases(made)
    except Exception:  # noqa: BLE001  # it lacks the type, or the type has no defaults
        return {}


def with_aliases(made: Any) -> Config:
    """Give each value under all its names, since checkpoints often use an older one."""
    config: Config = json.loads(json.dumps(made.to_diff_dict()))
    for alias, key in getattr(made, "attribute_map", {}).items():
        if key in config:
            config.setdefault(alias, config[key])
    if config.get("text_config"):
        config["text_config"] = with_aliases(made.text_config)
    config.pop("transformers_version", None)
    return config
