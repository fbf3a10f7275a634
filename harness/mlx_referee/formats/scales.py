"""The values that a hidden run's figures may take, which bounds what a worker can spell in them.

A field gets its scale as an annotation. With n values on it, it carries at most log2(n) bits.
"""

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from msgspec.structs import fields, replace

from mlx_referee.formats.types import Part
from mlx_referee.stats import significant

P = TypeVar("P", bound=Part)


@dataclass(frozen=True)
class Scale:
    """Values from `least` to `most`, with `steps` equal ratios in each factor of ten.

    Each is written to so many `figures`. A value beyond an end is rounded to that end.
    """

    least: float
    most: float
    steps: int
    figures: int
    has_zero: bool = False
    rounding: Literal["nearest", "up", "down"] = "nearest"

    def __len__(self) -> int:
        decades = math.log10(self.most / self.least)
        return self._index_of_least + round(self.steps * decades) + 1

    @property
    def _index_of_least(self) -> int:
        return 1 if self.has_zero else 0

    def __getitem__(self, index: int) -> float:
        if not 0 <= index < len(self):
            raise IndexError(index)
        if self.has_zero and index == 0:
            return 0.0
        exact = self.least * 10 ** ((index - self._index_of_least) / self.steps)
        return significant(exact, self.figures)

    def round(self, value: float, bar: float | None = None) -> float:
        """Round a value. With a `bar`, such as a floor, it stays on its own side of that."""
        below = self[max(bisect_right(self, value) - 1, 0)]
        above = self[min(bisect_left(self, value), len(self) - 1)]
        if bar is not None and below < bar <= above:
            return above if value >= bar else below
        if self.rounding == "nearest":
            return below if value - below < above - value else above
        return above if self.rounding == "up" else below


def scale_of(annotation: Any) -> Scale | None:
    extras = getattr(annotation, "__metadata__", ())
    return next((extra for extra in extras if isinstance(extra, Scale)), None)


def on_their_scales(part: P) -> P:
    """Round each figure that has a scale, in this part and in those that it holds."""
    rounded = {
        field.name: _rounded(getattr(part, field.name), field.type) for field in fields(part)
    }
    return replace(part, **rounded)


def _rounded(value: Any, annotation: Any) -> Any:
    if isinstance(value, Part):
        return on_their_scales(value)
    if isinstance(value, tuple):
        return tuple(_rounded(item, annotation) for item in value)
    scale = scale_of(annotation)
    if value is None or scale is None:
        return value
    rounded = scale.round(value)
    return math.ceil(rounded) if annotation.__origin__ is int else rounded


SPEEDUP = Scale(0.001, 1000, steps=5000, figures=5)
SCENARIO_SPEEDUP = Scale(0.01, 100, steps=2400, figures=4)
LATENCY_SPEEDUP = Scale(0.01, 100, steps=180, figures=4)
# A margin is half an interval, in logarithms. Rounding it up keeps the interval honest.
SCORE_MARGIN = Scale(0.0001, 10, steps=240, figures=3, rounding="up")
PHASE_MARGIN = Scale(0.0001, 10, steps=24, figures=2, rounding="up")
ROUGH_MARGIN = Scale(0.001, 10, steps=12, figures=2, rounding="up")
NEAR_ONE = Scale(0.5, 2, steps=960, figures=4)
SPREAD = Scale(0.001, 10, steps=12, figures=2, has_zero=True)
WEIGHTED_SECONDS = Scale(1e-6, 1000, steps=960, figures=4)
PHASE_RATE = Scale(0.01, 1e6, steps=48, figures=3)
SCENARIO_RATE = Scale(0.1, 1e5, steps=12, figures=2)
SECONDS = Scale(0.001, 1000, steps=12, figures=2)
ROUGH_SECONDS = Scale(0.001, 1000, steps=6, figures=2)
SECONDS_OR_NONE = Scale(0.0001, 1e5, steps=6, figures=2, has_zero=True)
CPU_SECONDS = Scale(1e-7, 1000, steps=12, figures=2, has_zero=True, rounding="down")
GIGABYTES = Scale(0.01, 10_000, steps=24, figures=2)
BYTES = Scale(1000, 1e14, steps=12, figures=2, has_zero=True)
EVENTS = Scale(0.1, 1e9, steps=12, figures=2, has_zero=True)
AT_LEAST = Scale(1, 1e5, steps=3, figures=1, has_zero=True, rounding="down")
TALLY = Scale(1, 1e7, steps=24, figures=2, has_zero=True, rounding="down")
LOGIT_ERROR = Scale(1e-7, 10, steps=96, figures=3, has_zero=True)
MEAN_GAP = Scale(1e-9, 10, steps=12, figures=2, has_zero=True)
SHARE = Scale(0.01, 1, steps=48, figures=3, has_zero=True)
