"""Gives a config a smaller vocabulary."""

import re
from typing import Any

from mlx_referee.worker.miniatures.keys import ConfigKeys
from mlx_referee.worker.miniatures.tables import Config, rules

SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def with_vocabulary(config: Config, keys: ConfigKeys, size: int) -> Config:
    changed = dict(config)
    for key, value in (keys.defaults | config).items():
        if key == "text_config" and isinstance(value, dict):
            changed[key] = with_vocabulary(value, keys.text or ConfigKeys(), size)
        elif value and re.fullmatch(rules("keys")["vocabulary"], key):
            changed[key] = size
        elif value and re.fullmatch(rules("keys")["token"], key):
            changed[key] = _inside(value, size)
    return changed | SPECIAL_TOKENS | {"vocab_size": size}


def _inside(token: Any, size: int) -> Any:
    if isinstance(token, list):
        return [_inside(each, size) for each in token]
    if type(token) is not int or token < size:
        return token
    reserved = len(SPECIAL_TOKENS)
    return reserved + token % (size - reserved)
