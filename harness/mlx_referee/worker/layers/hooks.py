"""Wraps the calls of one module for a while, in MLX and in PyTorch alike."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass
class ModuleCall:
    """A call that is about to be made. A hook may change its arguments."""

    function: Callable[..., Any]
    arguments: list[Any]
    keywords: dict[str, Any]

    def make(self) -> Any:
        return self.function(*self.arguments, **self.keywords)

    def values(self) -> list[Any]:
        return [*self.arguments, *self.keywords.values()]

    def substitute(self, old: Any, new: Any) -> None:
        self.arguments = [new if value is old else value for value in self.arguments]
        for name, value in self.keywords.items():
            if value is old:
                self.keywords[name] = new


@contextmanager
def hooked(module: Any, hook: Callable[[ModuleCall], Any]) -> Iterator[None]:
    """Have `hook` answer the module's calls. MLX has no hooks, so this swaps the module's class."""
    own_class = type(module)

    def call(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return hook(ModuleCall(own_class.__call__.__get__(self), list(arguments), keywords))

    members = {"__call__": call, "__module__": own_class.__module__}
    object.__setattr__(module, "__class__", type(own_class.__name__, (own_class,), members))
    try:
        yield
    finally:
        object.__setattr__(module, "__class__", own_class)
