"""Makes up a full-sized config for a model type, like those of its real checkpoints."""

import json
from dataclasses import dataclass, field

from mlx_referee.worker.miniatures.rope import with_newer_spelling, with_older_spelling
from mlx_referee.worker.miniatures.tables import ArchitectureFacts, Config, rules


@dataclass(frozen=True)
class ConfigKeys:
    """What a library reads of a config. A model that wraps a language model has `text` too."""

    required: list[str] = field(default_factory=list)
    defaults: Config = field(default_factory=dict)
    text: "ConfigKeys | None" = None

    def missing_from(self, config: Config) -> list[str]:
        missing = [key for key in self.required if key not in config]
        text = config.get("text_config")
        if self.text is not None and isinstance(text, dict):
            missing += [f"text_config.{key}" for key in self.text.missing_from(text)]
        return missing


def default_config(model_type: str, facts: ArchitectureFacts, keys: ConfigKeys) -> Config:
    found = _transformers_defaults(facts.like or model_type)
    text = found.pop("text_config", None)
    if keys.text is None:
        return _completed(text or found, facts, keys) | {"model_type": model_type}
    if facts.text is not None:
        text = _transformers_defaults(facts.text) | {"model_type": facts.text}
    text = _completed({"model_type": model_type} | (text or {}), facts, keys.text)
    outer = {"model_type": model_type, "text_config": text}
    if "tie_word_embeddings" in text:
        outer["tie_word_embeddings"] = text["tie_word_embeddings"]
    return outer | facts.outer


def _completed(found: Config, facts: ArchitectureFacts, keys: ConfigKeys) -> Config:
    config = with_older_spelling(found)
    usual = rules("usual")
    for key in keys.required:
        if key in usual and config.get(key) is None:
            config[key] = usual[key]
    for key, value in rules("usual_when_unset").items():
        known = keys.defaults | config
        if key in known and not known[key]:
            config[key] = value
    config.update(_grouped_queries(keys.defaults | config))
    config.update(facts.settings)
    for key in facts.without:
        config.pop(key, None)
    for key in keys.required:
        if key in rules("keys")["may_be_null"]:
            config.setdefault(key, None)
    if "rope_parameters" in facts.settings:
        return config
    return with_newer_spelling(config)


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
        return _with_aliases(made)
    except Exception:  # noqa: BLE001  # it lacks the type, or the type has no defaults
        return {}


def _with_aliases(made: object) -> Config:
    """Give each value under all its names, since checkpoints often use an older one."""
    config: Config = json.loads(json.dumps(made.to_diff_dict()))  # type: ignore[attr-defined]
    for alias, key in getattr(made, "attribute_map", {}).items():
        if key in config:
            config.setdefault(alias, config[key])
    if config.get("text_config"):
        config["text_config"] = _with_aliases(made.text_config)  # type: ignore[attr-defined]
    config.pop("transformers_version", None)
    return config
