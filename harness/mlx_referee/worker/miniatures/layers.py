"""Keeps one layer of each kind, and rewrites every key that tells the layers apart."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mlx_referee.worker.miniatures.tables import Config, rules

FEWEST_LAYERS = 2
MOST_KINDS = 4  # a list with more distinct values is a gradient, such as of widths


@dataclass(frozen=True)
class LayerTrait:
    """What one key says of each layer.

    `rewrite` is given the values of the layers that are kept. It returns the keys that say so, or
    None if the key cannot, as when they have no period.
    """

    values: Sequence[Any]
    rewrite: Callable[[list[Any]], Config | None]


def with_few_layers(config: Config, fixed_period: int | None) -> Config:
    count_keys = [key for key in rules("layers")["count"] if _is_whole(config.get(key))]
    if not count_keys:
        return config
    count = config[count_keys[0]]
    traits = _traits(config, count)
    if fixed_period is not None:
        traits.append(_fixed_period(fixed_period, count))
    kept = _first_of_each_kind(traits, count)
    changes = _rewritten(traits, kept)
    if changes is None:
        kept = list(range(kept[-1] + 1))
        changes = _rewritten(traits, kept) or {}
    return _merged(config, changes) | dict.fromkeys(count_keys, len(kept))


def _first_of_each_kind(traits: list[LayerTrait], count: int) -> list[int]:
    telling = [trait for trait in traits if len(set(map(repr, trait.values))) <= MOST_KINDS]
    first_by_kind: dict[str, int] = {}
    for layer in range(count):
        kind = repr([trait.values[layer] for trait in telling])
        first_by_kind.setdefault(kind, layer)
    kept = list(first_by_kind.values())
    if len(kept) < FEWEST_LAYERS:
        return list(range(min(count, FEWEST_LAYERS)))
    return kept


def _rewritten(traits: list[LayerTrait], kept: list[int]) -> Config | None:
    changes: Config = {}
    for trait in traits:
        change = trait.rewrite([trait.values[layer] for layer in kept])
        if change is None:
            return None
        changes = _merged(changes, change)
    return changes


def _merged(config: Config, changes: Config) -> Config:
    merged = dict(config)
    for key, value in changes.items():
        if key in rules("layers")["tables"] and key in merged:
            merged[key] = merged[key] | value
        else:
            merged[key] = value
    return merged


def _traits(config: Config, count: int) -> list[LayerTrait]:
    traits = []
    for key, value in config.items():
        if key in rules("layers")["tables"] and isinstance(value, dict):
            traits += [_within(key, trait) for trait in _traits(value, count)]
        elif trait := _trait(config, key, count):
            traits.append(trait)
    return traits


def _trait(config: Config, key: str, count: int) -> LayerTrait | None:
    value = config[key]
    names = rules("layers")
    if key in names["index"] and value in range(count):
        values = [layer == value for layer in range(count)]
        return LayerTrait(values, lambda kept: {key: kept.index(True)})
    if _is_whole(value):
        return _trait_of_number(config, key, count)
    if not isinstance(value, list | str | dict) or not value:
        return None
    if key in names["numbered_from"]:
        return _numbered(key, value, count, first=names["numbered_from"][key])
    if isinstance(value, dict):
        return _overrides(key, value, count) if key in names["overrides"] else None
    is_long_list = isinstance(value, list) and count <= len(value) <= count + names["spare"]
    if key in names["cycles"] or (is_long_list and key not in names["never"]):
        return _listed(key, value, count)
    return None


def _trait_of_number(config: Config, key: str, count: int) -> LayerTrait | None:
    value = config[key]
    names = rules("layers")
    layers = range(count)
    if key in names["leading"]:
        return LayerTrait([layer < value for layer in layers], lambda kept: {key: sum(kept)})
    if key in names["trailing"]:
        values = [layer >= count - value for layer in layers]
        return LayerTrait(values, lambda kept: {key: sum(kept)})
    if key in names["last_index"]:
        return LayerTrait([layer <= value for layer in layers], lambda kept: {key: sum(kept) - 1})
    if key in names["periods"]:
        return _periodic(config, key, count, phase=names["periods"][key])
    return None


def _listed(key: str, value: list[Any] | str, count: int) -> LayerTrait:
    values = [value[layer % len(value)] for layer in range(count)]
    if isinstance(value, str):
        return LayerTrait(values, lambda kept: {key: "".join(kept)})
    return LayerTrait(values, lambda kept: {key: kept})


def _numbered(key: str, value: Any, count: int, first: int) -> LayerTrait:
    """Read a list of layers' numbers, which may be one string with commas."""
    is_text = isinstance(value, str)
    numbers = [int(number) for number in value.split(",")] if is_text else value

    def rewrite(kept: list[bool]) -> Config:
        listed = [number for number, is_listed in enumerate(kept, first) if is_listed]
        return {key: ",".join(map(str, listed)) if is_text else listed}

    return LayerTrait([layer + first in numbers for layer in range(count)], rewrite)


def _overrides(key: str, value: Config, count: int) -> LayerTrait:
    by_layer = {int(number): settings for number, settings in value.items()}

    def rewrite(kept: list[Config | None]) -> Config:
        return {key: {str(layer): settings for layer, settings in enumerate(kept) if settings}}

    return LayerTrait([by_layer.get(layer) for layer in range(count)], rewrite)


def _periodic(config: Config, key: str, count: int, phase: int | str) -> LayerTrait:
    """Read a period. `phase` is the special layer's place in it, or the key that has the place."""
    period = config[key]
    place = config.get(phase, 0) if isinstance(phase, str) else phase

    def rewrite(kept: list[bool]) -> Config | None:
        if kept == _every(period, place, len(kept)):
            return {}
        for shorter in range(1, len(kept) + 1):
            for new_place in range(shorter) if isinstance(phase, str) else [phase]:
                if kept == _every(shorter, new_place, len(kept)):
                    moved = {phase: new_place} if isinstance(phase, str) else {}
                    return {key: shorter} | moved
        return None

    return LayerTrait(_every(period, place, count), rewrite)


def _fixed_period(period: int, count: int) -> LayerTrait:
    def rewrite(kept: list[bool]) -> Config | None:
        return {} if kept == _every(period, -1, len(kept)) else None

    return LayerTrait(_every(period, -1, count), rewrite)


def _within(table: str, trait: LayerTrait) -> LayerTrait:
    def rewrite(kept: list[Any]) -> Config | None:
        change = trait.rewrite(kept)
        return None if change is None else {table: change}

    return LayerTrait(trait.values, rewrite)


def _every(period: int, place: int, count: int) -> list[bool]:
    return [layer % period == place % period for layer in range(count)]


def _is_whole(value: object) -> bool:
    return type(value) is int and value > 0
