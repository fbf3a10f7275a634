"""Checks data against a shipped schema, and words each fault as a key and a fix."""

import difflib
import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import islice
from typing import Any

import jsonschema_rs

from mlx_referee.storage.bundled import SCHEMAS

MAX_FAULTS = 20
MAX_EXPLAINED_VALUES = 30_000
"""The validator builds every error before it yields one, at about 2 kB each."""
_MAX_QUOTED_CHARACTERS = 60
TOO_LARGE_TO_EXPLAIN = "does not follow its schema."
_TYPES = {
    "array": "a list",
    "boolean": "true or false",
    "integer": "a whole number, without quotes",
    "null": "null",
    "number": "a number, without quotes",
    "object": "a table of keys",
    "string": "text in quotes",
}
_BOUNDS = {
    "minimum": "must be at least {}",
    "maximum": "must be at most {}",
    "exclusiveMinimum": "must be more than {}",
    "exclusiveMaximum": "must be less than {}",
    "minItems": "needs at least {} entries",
    "maxItems": "may have at most {} entries",
    "minLength": "needs at least {} characters",
    "maxLength": "may have at most {} characters",
}


@cache
def load_schema(name: str) -> dict[str, Any]:
    schema: dict[str, Any] = json.loads((SCHEMAS / f"{name}.schema.json").read_bytes())
    return schema


@cache
def _validator(name: str) -> jsonschema_rs.Draft202012Validator:
    return jsonschema_rs.Draft202012Validator(load_schema(name))


def schema_faults(name: str, data: Any, *, quote: bool = True) -> list[str]:
    """List what is wrong with `data`. Without `quote`, no fault repeats any of it."""
    if _validator(name).is_valid(data):
        return []
    if _is_too_large_to_explain(data):
        return [TOO_LARGE_TO_EXPLAIN]
    schema = load_schema(name)
    errors = _validator(name).iter_errors(data)
    faults = (fault for error in errors for fault in _explain(schema, error, quote=quote))
    return list(dict.fromkeys(islice(faults, MAX_FAULTS)))


def _is_too_large_to_explain(data: Any) -> bool:
    possible_errors = 0
    for value in _values_in(data):
        # An object can have an error for each key that it lacks.
        here = 10 if isinstance(value, dict) else 1
        possible_errors += here
        if possible_errors >= MAX_EXPLAINED_VALUES:
            return True
    return False


def _values_in(value: Any) -> Iterator[Any]:
    """Yield a value, and every value within it."""
    yield value
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            yield from _values_in(item)


def key_path(parts: Iterable[str | int]) -> str:
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts)
    return path.removeprefix(".") or "top level"


def _explain(schema: dict[str, Any], error: Any, *, quote: bool) -> Iterator[str]:
    keyword = error.schema_path[-1]
    rule = _at(schema, error.schema_path[:-1])
    details = error.kind.as_dict()
    path = error.instance_path
    if keyword == "anyOf":
        # Every choice in these schemas is "this, or null"; the first branch explains the fault.
        branches = zip(rule["anyOf"], details["context"], strict=True)
        inner_errors = next(errors for branch, errors in branches if branch != {"type": "null"})
        for inner in inner_errors:
            yield from _explain(schema, inner, quote=quote)
    elif keyword == "additionalProperties" and not quote:
        yield f"{key_path(path)}: holds a key that the format does not have."
    elif keyword == "additionalProperties":
        for unexpected in details["unexpected"]:
            key = unexpected[:_MAX_QUOTED_CHARACTERS]
            yield f"{key_path([*path, key])}: unknown key. {_suggest(schema, rule, key)}"
    elif keyword == "required":
        yield f"{key_path([*path, details['property']])}: is missing. Add it."
    else:
        found = f", but is {_brief(error.instance)}" if quote else ""
        yield f"{key_path(path)}: {_demand(keyword, rule)}{found}."


def _demand(keyword: str, rule: dict[str, Any]) -> str:
    if keyword == "type":
        return f"must be {_TYPES[rule['type']]}"
    if keyword == "enum":
        return "must be " + " or ".join(json.dumps(choice) for choice in rule["enum"])
    if keyword in _BOUNDS:
        return _BOUNDS[keyword].format(rule[keyword])
    return f"must be {rule.get('description', 'in the documented form')}"


def _suggest(schema: dict[str, Any], rule: dict[str, Any], key: str) -> str:
    """Suggest the table that has this key, or else the nearest key in this one."""
    here = list(rule.get("properties", {}))
    homes = [
        f"[{table}]"
        for table, child in schema["properties"].items()
        if key in _resolve(schema, child).get("properties", {})
    ]
    if key in schema["properties"]:
        return "It belongs at the top level, before the first table."
    if homes:
        return f"It belongs under {' or '.join(homes)}."
    if nearest := difflib.get_close_matches(key.lower(), here, n=1, cutoff=0.5):
        return f'Did you mean "{nearest[0]}"?'
    return f"Remove it. The keys here are {', '.join(here)}."


def _at(schema: dict[str, Any], path: Sequence[str | int]) -> Any:
    node: Any = schema
    for part in path:
        node = node[int(part)] if isinstance(node, list) else node[part]
    return node


def _resolve(schema: dict[str, Any], rule: dict[str, Any]) -> Any:
    if "$ref" not in rule:
        return rule
    return _at(schema, rule["$ref"].removeprefix("#/").split("/"))


def _brief(value: object) -> str:
    if isinstance(value, list):
        return f"a list of {len(value)}"
    if isinstance(value, dict):
        return "a table"
    return json.dumps(value)[:_MAX_QUOTED_CHARACTERS]
