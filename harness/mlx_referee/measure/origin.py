"""Checks that a worker runs its own side's code, and no other copy of it."""

from collections.abc import Sequence

from mlx_referee.errors import UsageError
from mlx_referee.formats.types import COMPARED_SIDES, Part
from mlx_referee.measure.engine import Engine


class Import(Part, frozen=True):
    """A top-level module that a worker has loaded, and whether all of it is the side's own."""

    module: str
    version: str
    own: bool


def require_own_modules(engine: Engine, imports: Sequence[Import]) -> None:
    name = COMPARED_SIDES[engine.side]
    used = [each for each in imports if each.module in engine.modules]
    if foreign := [each.module for each in used if not each.own]:
        raise UsageError(
            f"{name} has its own {foreign[0]}, but its worker imported another copy. If it is"
            " a part of a package, bring the whole. If the engine's folder has one too, remove"
            f" that. If {name} is itself the engine, name its folder with --engine."
        )
    if not used:
        modules = ", ".join(sorted(engine.modules)[:8])
        raise UsageError(
            f"The engine imported nothing of {name}, which has {modules}. So"
            " the result would not be about it. Name an engine that uses it, with --engine."
        )
