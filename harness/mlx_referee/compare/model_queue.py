"""The models that a comparison goes through: those that were named, and then the changed ones."""

from collections.abc import Collection, Sequence

from mlx_referee.compare.changed_architectures import changed_architectures
from mlx_referee.compare.environments import import_path
from mlx_referee.compare.named_models import NamedModel, miniature_of_type
from mlx_referee.errors import UsageError
from mlx_referee.formats.comparison import CHANGED
from mlx_referee.measure.engine import Contenders

MOST_CHANGED = 8
"""How many architectures `--model changed` takes."""
_LAST_RESORT = miniature_of_type("llama")


class ModelQueue:
    """`all` may grow while it is gone through. `left_out` has the types that are not checked."""

    def __init__(
        self, named: Sequence[NamedModel], given: Collection[str], engines: Contenders
    ) -> None:
        self._named = named
        self._without_a_miniature = 0
        self.all = list(named)
        self.left_out: list[str] = []
        if CHANGED in given:
            base_path = import_path(engines.baseline)
            head_path = import_path(engines.candidate)
            touched = changed_architectures(
                base_path, head_path, engines.candidate.shipped, MOST_CHANGED
            )
            self.all += [
                each for each in map(miniature_of_type, touched.chosen) if each not in named
            ]
            self.left_out += touched.left_out

    def leave_out(self, model: NamedModel, reason: str) -> None:
        """Go on without a changed architecture that has no miniature. A named one is an error."""
        if model in self._named:
            raise UsageError(f"--model {model.name}: it has no miniature. {reason}") from None
        self.left_out.append(model.model_type)
        self._without_a_miniature += 1
        if self._without_a_miniature == len(self.all) and _LAST_RESORT not in self.all:
            self.all.append(_LAST_RESORT)  # so that at least the shared code is checked
