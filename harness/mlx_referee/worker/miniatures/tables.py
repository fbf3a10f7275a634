"""Reads the two data files: the general rules, and what is known of each architecture."""

import copy
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

Config = dict[str, Any]
Value = TypeVar("Value")


@dataclass(frozen=True)
class ArchitectureFacts:
    """One entry of architectures.toml, which explains the fields."""

    like: str | None = None
    text: str | None = None
    settings: Config = field(default_factory=dict)
    without: list[str] = field(default_factory=list)
    sizes: Config = field(default_factory=dict)
    fixed_period: int | None = None
    least_vocabulary: int = 0
    packed: bool = False
    hidden_from_transformers: bool = False
    renamed: dict[str, str] = field(default_factory=dict)
    mxfp4: str | None = None
    weights: dict[str, list[float]] = field(default_factory=dict)


def rules(section: str) -> Config:
    found: Config = _read("rules.toml")[section]
    return found


def facts_of(*model_types: str) -> ArchitectureFacts:
    """Give the entry of the first of these types that has one."""
    for model_type in model_types:
        if entry := _entry(model_type):
            return ArchitectureFacts(**entry)
    return ArchitectureFacts()


def first_match(by_pattern: Mapping[str, Value], key: str) -> Value | None:
    for pattern, value in by_pattern.items():
        if re.fullmatch(pattern, key):
            return value
    return None


def _entry(model_type: str) -> Config:
    entry: Config = copy.deepcopy(_read("architectures.toml").get(model_type, {}))
    relative = entry.get("like") or entry.get("text")
    if relative is None:
        return entry
    inherited = _entry(relative)
    for name in ("settings", "sizes", "weights"):
        entry[name] = inherited.get(name, {}) | entry.get(name, {})
    return inherited | entry


@cache
def _read(name: str) -> Config:
    return tomllib.loads(Path(__file__).with_name(name).read_text(encoding="utf-8"))
