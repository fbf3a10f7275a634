"""Finds things in whichever release of mlx-lm a side has, and says what that release lacks."""

import copy
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import wraps
from importlib import import_module
from inspect import Parameter, signature
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_referee.completions import DeclinedError
from mlx_referee.worker.interface import Context

_GATHER_MM = mx.gather_mm


def load_model(
    weights: Path, context: Context, *, float32: bool, adapter: str | None = None
) -> tuple[Any, Any]:
    """Return the model and its tokenizer."""
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers would load it, slowly
    if not mx.metal.is_available():  # early releases take Metal for granted, to wire its memory
        for name in ("mlx_lm.utils", "mlx_lm.generate"):
            vars(import_module(name))["wired_limit"] = lambda *_, **__: nullcontext()
    load = import_module("mlx_lm").load
    trust = {"trust_remote_code": context.trust_remote_code}
    options = those_taken(load, trust) | all_taken(load, adapter_path=adapter)
    model, tokenizer = load(str(weights), dict(trust), lazy=True, **options)
    if float32 and context.widens_weights:
        model.set_dtype(mx.float32)
    elif float32:
        _widen_all_but_matrices(model)
    elif mx.default_device() == mx.cpu:
        mx.gather_mm = _gather_mm_in_16_bits
    mx.eval(model.parameters())
    return model, tokenizer


def _widen_all_but_matrices(model: Any) -> None:
    """MLX widens a matrix for each product with float32, so the model still computes in that."""

    def is_widened(module: Any, key: str, value: Any) -> bool:
        is_matrix = key == "weight" and type(module).__name__.endswith("Linear")
        return bool(model.valid_parameter_filter(module, key, value)) and not is_matrix

    def widened(array: mx.array) -> mx.array:
        return array.astype(mx.float32) if mx.issubdtype(array.dtype, mx.floating) else array

    model.apply(widened, is_widened)


def _gather_mm_in_16_bits(left: mx.array, right: mx.array, *rest: Any, **keywords: Any) -> Any:
    """MLX's CPU has it only in float32. This sums in that and rounds once, as a GPU does."""
    product = _GATHER_MM(left.astype(mx.float32), right.astype(mx.float32), *rest, **keywords)
    return product.astype(left.dtype if left.dtype == right.dtype else mx.float32)


def find(name: str, *modules: str) -> Any:
    """Return `name` from the first of these modules of mlx-lm that has it, or else None."""
    for module in modules:
        if found := getattr(import_module(f"mlx_lm.{module}"), name, None):
            return found
    return None


def require(name: str, *modules: str) -> Any:
    found = find(name, *modules)
    if found is None:
        raise DeclinedError(f"it has no {name}")
    return found


def those_taken(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the arguments that the function takes."""
    parameters = signature(function).parameters
    if any(each.kind is Parameter.VAR_KEYWORD for each in parameters.values()):
        return dict(arguments)
    return {name: value for name, value in arguments.items() if name in parameters}


def all_taken(function: Callable[..., Any], **arguments: Any) -> dict[str, Any]:
    """Keep the arguments that are not None, and decline if the function lacks one of them."""
    given = {name: value for name, value in arguments.items() if value is not None}
    if missing := given.keys() - those_taken(function, given).keys():
        raise DeclinedError(f"its {function.__name__} has no {min(missing)}")
    return given


def with_hook(model: Any, hook: Callable[[Any, Any], Any]) -> Any:
    """Return a model with the same weights, whose result is `hook(tokens, logits)`."""
    forward = type(model).__call__

    @wraps(forward)
    def hooked(self: Any, tokens: Any, *arguments: Any, **keywords: Any) -> Any:
        return hook(tokens, forward(self, tokens, *arguments, **keywords))

    twin = copy.copy(model)
    subclass = type(type(model).__name__, (type(model),), {"__call__": hooked})
    object.__setattr__(twin, "__class__", subclass)
    return twin
