"""Finds where two documents differ."""

import math
from collections.abc import Iterator
from typing import Any

import msgspec

from mlx_referee.formats.faults import key_path
from mlx_referee.formats.types import Part


def differences(found: Part, expected: Part) -> list[str]:
    """List the keys at which two documents differ.

    Floats may differ as two machines' logarithms do.
    """
    return list(_differences(msgspec.to_builtins(found), msgspec.to_builtins(expected), []))


def _differences(found: Any, expected: Any, path: list[str | int]) -> Iterator[str]:
    if isinstance(found, dict) and isinstance(expected, dict):
        for key in expected:
            yield from _differences(found.get(key), expected[key], [*path, key])
    elif (
        isinstance(found, tuple | list)
        and isinstance(expected, tuple | list)
        and len(found) == len(expected)
    ):
        for index, pair in enumerate(zip(found, expected, strict=True)):
            yield from _differences(*pair, [*path, index])
    elif isinstance(found, float) and isinstance(expected, float):
        if not math.isclose(found, expected, rel_tol=1e-11):
            yield key_path(path)
    elif found != expected:
        yield key_path(path)
