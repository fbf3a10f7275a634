"""Finds the model within an engine, and its layers, with no knowledge of the architecture."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from mlx_referee.worker.layers.frameworks import Framework, loaded_frameworks

_NOT_OF_THE_TEXT = re.compile(r"vision|visual|audio|mtp")
_DEEPEST_ATTRIBUTE = 3


@dataclass(frozen=True, kw_only=True)
class Anatomy:
    framework: Framework
    model: Any
    layers: list[Any]
    layers_path: str

    def outer_norms(self) -> dict[str, Any]:
        """Return the norms that lie in no layer, each by the last part of its path."""
        return {
            path.rpartition(".")[2]: module
            for path, module in self.model.named_modules()
            if "norm" in type(module).__name__.lower() and self.is_outside_the_layers(path)
        }

    def is_outside_the_layers(self, path: str) -> bool:
        return not (path.startswith(f"{self.layers_path}.") or _NOT_OF_THE_TEXT.search(path))


def anatomy_of(engine: object) -> Anatomy | None:
    """Take the largest model among the engine's attributes, or else among theirs."""
    frameworks = loaded_frameworks()
    holders = [engine]
    for _ in range(_DEEPEST_ATTRIBUTE):
        holders = [value for holder in holders for value in _attributes(holder)]
        found = [
            anatomy
            for value in holders
            for framework in frameworks
            if isinstance(value, framework.module_class)
            and (anatomy := _with_layers(framework, value))
        ]
        if found:
            return max(found, key=lambda each: _size(each.framework, each.layers))
    return None


def _attributes(holder: object) -> list[Any]:
    return list(getattr(holder, "__dict__", {}).values())


def _with_layers(framework: Framework, model: Any) -> Anatomy | None:
    """The layers are the list of modules that holds the most weights."""
    lists: dict[str, dict[int, Any]] = defaultdict(dict)
    for path, module in model.named_modules():
        holder, _, number = path.rpartition(".")
        is_nested = any(part.isdigit() for part in holder.split("."))  # as a layer's experts are
        if number.isdigit() and not is_nested and not _NOT_OF_THE_TEXT.search(path):
            lists[holder][int(number)] = module
    if not lists:
        return None
    path = max(lists, key=lambda each: _size(framework, list(lists[each].values())))
    layers = [lists[path][number] for number in sorted(lists[path])]
    return Anatomy(framework=framework, model=model, layers=layers, layers_path=path)


def _size(framework: Framework, modules: list[Any]) -> int:
    return sum(
        math.prod(weight.shape) for module in modules for _, weight in framework.weights(module)
    )
