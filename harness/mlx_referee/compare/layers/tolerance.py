"""What counts as more than rounding at a tap. Pure."""

import math
from dataclasses import dataclass

from mlx_referee.compare.layers.tapped_sides import MeasuredTap
from mlx_referee.formats.divergence import AddedError, ModuleKind
from mlx_referee.formats.types import as_label
from mlx_referee.stats import significant

ROOM = 8
"""HEAD's error may be so many times what rounding does to the other side."""
_LAST_PLACE = {"bfloat16": 2.0**-7, "float16": 2.0**-10}
_FLOAT32_LAST_PLACE = 2.0**-23
_FLOAT32_FLOOR = 3e-5
_FLOOR_FOR_EACH_TOKEN = 2e-7
"""A position's angle is rounded in proportion to the position, and no nudge shows that."""
HIGHEST_LIMIT = 0.25
"""A faulty yardstick widens no limit beyond this."""
_TIES_IN_FLOAT32 = 0.002
_TIES_IN_16_BITS = 0.25
_MOST_FIGURE = 1e9
_MOST_COUNT = 1 << 31


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    float_type: str
    tokens: int
    has_ties: bool
    """Whether rounding alone can pick other experts or keys, and so move one position far."""

    @property
    def nudge(self) -> float:
        return _LAST_PLACE.get(self.float_type, _FLOAT32_LAST_PLACE)

    def limit_for(self, rounding: float) -> float:
        floor = max(_FLOAT32_FLOOR + _FLOOR_FOR_EACH_TOKEN * self.tokens, 2 * self.nudge)
        return min(max(ROOM * _figure(rounding), floor), HIGHEST_LIMIT)

    def added_error(
        self, tap: MeasuredTap, layer: int | None, module: ModuleKind | None, name: str = ""
    ) -> AddedError:
        """Judge a reading, and bound all that the worker chose."""
        reading = tap.reading
        first = reading.first_over
        return AddedError(
            layer=layer,
            module=module,
            name=as_label(name),
            error=_figure(reading.worst),
            rounding=_figure(tap.rounding),
            limit=_figure(tap.limit),
            differs=reading.positions_over > self._share_of_ties() * max(reading.positions, 0),
            positions=_count(reading.positions),
            positions_over=_count(reading.positions_over),
            first_position=None if first is None else _count(first),
        )

    def _share_of_ties(self) -> float:
        if not self.has_ties:
            return 0
        return _TIES_IN_16_BITS if self.float_type in _LAST_PLACE else _TIES_IN_FLOAT32


def _figure(value: float) -> float:
    if math.isnan(value):
        return _MOST_FIGURE
    return significant(min(value, _MOST_FIGURE), 3) if value > 0 else 0.0


def _count(value: int) -> int:
    return min(max(value, 0), _MOST_COUNT)
