"""Finds where two documents differ."""

import math
from collections.abc import Iterator
from typing import Any

import msgspec

from mlx_referee.formats.faults import key_path
from mlx_referee.formats.types import Part

_FLOAT_TOLERANCE = 1e-11
"""Relative. Floats may differ as two machines' logarithms do."""


def differences(found: Part, expected: Part) -> list[str]:
    """List the keys at which two documents differ."""
    found_data = msgspec.to_builtins(found)
    expected_data = msgspec.to_builtins(expected)
    return list(_differences(found_data, expected_data, path=[]))


def _differences(found: Any, expected: Any, path: list[str | int]) -> Iterator[str]:
    if isinstance(found, dict) and isinstance(expected, dict):
        for key in expected:
            yield from _differences(found.get(key), expected[key], [*path, key])
    elif _are_lists_of_one_length(found, expected):
        for index, item in enumerate(expected):
            yield from _differences(found[index], item, [*path, index])
    elif isinstance(found, float) and isinstance(expected, float):
        if not math.isclose(found, expected, rel_tol=_FLOAT_TOLERANCE):
            yield key_path(path)
    elif found != expected:
        yield key_path(path)


def _are_lists_of_one_length(found: Any, expected: Any) -> bool:
    return (
        isinstance(found, tuple | list)
        and isinstance(expected, tuple | list)
        and len(found) == len(expected)
    )
