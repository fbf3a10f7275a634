"""A chart's geometry, in percentages of its frame. It fits any width with full-size text."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

_HOUR, _DAY = 3600, 86_400
_TIME_STEPS = (60, 300, 900, _HOUR, 3 * _HOUR, 6 * _HOUR, _DAY, 2 * _DAY, 7 * _DAY, 14 * _DAY)
_TICKS = 4


class Tick(NamedTuple):
    at: float
    label: str


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    labelled: tuple[tuple[float, str], ...]

    def at(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    @property
    def ticks(self) -> list[Tick]:
        return [Tick(self.at(value), label) for value, label in self.labelled]


class Mark(NamedTuple):
    """A dot is its one point; a line joins its points; a box lies between its two."""

    shape: str
    style: str
    points: Sequence[tuple[float, float]]
    tip: str = ""


@dataclass(frozen=True)
class Chart:
    """`summary` is what a screen reader says in its place. `legend` pairs styles with words."""

    title: str
    summary: str
    x: Axis
    y: Axis
    marks: Sequence[Mark]
    x_title: str = ""
    legend: Sequence[tuple[str, str]] = ()

    def placed(self, mark: Mark) -> list[tuple[float, float]]:
        return [(self.x.at(x), round(100 - self.y.at(y), 2)) for x, y in mark.points]


def value_axis(values: Iterable[float], unit: str = "") -> Axis:
    """From one round number to another, around all of the values."""
    low, *_, high = sorted([*values] * 2)
    if high - low <= max(high * 1e-4, 1e-9):
        low, high = low * 0.99, max(high * 1.01, 0.01)
    step = _round_step((high - low) / (_TICKS + 1))
    steps = range(math.floor(low / step), math.ceil(high / step) + 1)
    digits = max(0, -math.floor(math.log10(step)))
    labelled = tuple((n * step, f"{n * step:,.{digits}f}{unit}") for n in steps)
    return Axis(labelled[0][0], labelled[-1][0], labelled)


def count_axis(count: int) -> Axis:
    """For things numbered from 1."""
    step = max(1, round(_round_step(count / 8)))
    return Axis(0.5, count + 0.5, tuple((n, str(n)) for n in range(step, count + 1, step)))


def time_axis(first: float, last: float) -> Axis:
    margin = max((last - first) * 0.04, 60)
    low, high = max(first - margin, 0), last + margin
    wanted = (high - low) / _TICKS
    step = next((s for s in _TIME_STEPS if s >= wanted), math.ceil(wanted / _DAY) * _DAY)
    form = "%H:%M" if step < _DAY else "%b %d" if step < 90 * _DAY else "%b %Y"
    moments = range(math.ceil(low / step) * step, math.floor(high) + 1, step)
    labelled = tuple((at, datetime.fromtimestamp(at, UTC).strftime(form)) for at in moments)
    return Axis(low, high, labelled)


def _round_step(least: float) -> float:
    power = math.pow(10, math.floor(math.log10(least)))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
