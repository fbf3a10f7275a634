"""A chart's axes: what range each one covers, and which values it labels."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

_MINUTE = 60
_HOUR = 60 * _MINUTE
_DAY = 24 * _HOUR
_TIME_STEPS = (
    *(minutes * _MINUTE for minutes in (1, 5, 15)),
    *(hours * _HOUR for hours in (1, 3, 6)),
    *(days * _DAY for days in (1, 2, 7, 14)),
)
_MARGIN = 0.04
"""The room beyond the first and the last value, as a share of the distance between them."""
_SMALLEST = 1e-9
"""A logarithmic axis has no zero, so it takes any smaller value for this one."""
_MAX_LOG_TICKS = 7
_TICKS_ON_A_PHONE = 4
_CHARACTER_PERCENT = 2.4
"""About how much of the narrowest chart's width one character of a label takes."""


class Tick(NamedTuple):
    value: float
    label: str
    note: str = ""
    """A second line under the label. It takes the place of the axis's title."""
    minor: bool = False
    """Whether a narrow screen leaves it out."""


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: Sequence[Tick]
    logarithmic: bool = False

    def percent(self, value: float) -> float:
        """Say how far along the axis a value lies. One that is beyond an end lies at that end."""
        value = min(max(value, self.low), self.high)
        if self.logarithmic:
            share = math.log(value / self.low) / math.log(self.high / self.low)
        else:
            share = (value - self.low) / (self.high - self.low)
        return round(100 * share, 2)


def round_step(least: float) -> float:
    """Return the smallest number from `least` up that is 1, 2 or 5 times a power of ten."""
    power = math.pow(10, math.floor(math.log10(least)))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)


def linear_axis(
    values: Iterable[float], *, prefix: str = "", unit: str = "", signed: bool = False
) -> Axis:
    """Make an axis between two round numbers, around all of the values."""
    ordered = sorted(values)
    low = ordered[0]
    high = ordered[-1]
    if high - low <= max(abs(high) * 1e-4, 1e-9):  # too close together for labels to tell apart
        low -= abs(low) / 100
        high = max(high + abs(high) / 100, low + 0.01)
    step = round_step((high - low) / 5)
    ticks = []
    for multiple in range(math.floor(low / step), math.ceil(high / step) + 1):
        value = multiple * step
        sign = "+" if signed and value > 0 else ""
        ticks.append(Tick(value, f"{prefix}{sign}{_label(value, step)}{unit}"))
    return Axis(ticks[0].value, ticks[-1].value, _with_minor_ticks(ticks))


def log_axis(values: Iterable[float]) -> Axis:
    """Make a logarithmic axis that just spans the values, with round numbers for ticks.

    It does not go on to a round number, since the next one can be ten times as far.
    """
    low, high = _log_range(values)
    if high <= 5 * low:  # so short a range may hold only one of 1, 2 and 5
        step = round_step((high - low) / _MAX_LOG_TICKS)
        multiples = range(math.ceil(low / step), math.floor(high / step) + 1)
        ticks = [Tick(multiple * step, _label(multiple * step, step)) for multiple in multiples]
    else:
        ticks = [Tick(value, f"{value:,g}") for value in _round_log_values(low, high)]
    return Axis(low, high, _with_minor_ticks(ticks), logarithmic=True)


def _log_range(values: Iterable[float]) -> tuple[float, float]:
    ordered = sorted(max(value, _SMALLEST) for value in values)
    margin = max(math.pow(ordered[-1] / ordered[0], _MARGIN), 1.005)
    return ordered[0] / margin, ordered[-1] * margin


def _round_log_values(low: float, high: float) -> list[float]:
    """List round numbers between the two, as finely as there is room for."""
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for factors in ((1, 2, 5), (1, 3), (1,)):
        candidates = [factor * math.pow(10, power) for power in powers for factor in factors]
        values = [value for value in candidates if low <= value <= high]
        if len(values) <= _MAX_LOG_TICKS:
            return values
    stride = math.ceil(len(values) / _MAX_LOG_TICKS)
    return values[::stride]


def size_axis(sizes: Iterable[int]) -> Axis:
    """Make a logarithmic axis that labels the sizes themselves, as far as there is room."""
    ordered = sorted(set(sizes))
    low, high = _log_range(ordered)
    axis = Axis(low, high, ticks=(), logarithmic=True)
    ticks: list[Tick] = []
    taken_from = math.inf
    for size in reversed(ordered):
        label = f"{size:,}"
        half_width = _CHARACTER_PERCENT * (len(label) + 0.5) / 2
        if axis.percent(size) + half_width <= taken_from:
            ticks.insert(0, Tick(size, label))
            taken_from = axis.percent(size) - half_width
    return Axis(low, high, ticks, logarithmic=True)


def count_axis(count: int) -> Axis:
    """Make an axis for things that are numbered from 1."""
    step = max(1, round(round_step(count / 8)))
    ticks = [Tick(number, str(number)) for number in range(step, count + 1, step)]
    return Axis(0.5, count + 0.5, _with_minor_ticks(ticks))


def time_axis(first: float, last: float) -> Axis:
    """Make an axis for seconds since 1970, with labels in UTC."""
    margin = max((last - first) * _MARGIN, _MINUTE)
    low = max(first - margin, 0)
    high = last + margin
    least = (high - low) / 4
    whole_days = math.ceil(least / _DAY) * _DAY
    step = next((step for step in _TIME_STEPS if step >= least), whole_days)
    ticks = [
        Tick(moment, datetime.fromtimestamp(moment, UTC).strftime(_time_format(step)))
        for moment in range(math.ceil(low / step) * step, math.floor(high) + 1, step)
    ]
    return Axis(low, high, _with_minor_ticks(ticks))


def _label(value: float, step: float) -> str:
    """Write a tick's value with as many decimals as the step between ticks has."""
    decimals = max(0, -math.floor(math.log10(step)))
    return f"{value:,.{decimals}f}"


def _time_format(step: int) -> str:
    if step < _DAY:
        return "%H:%M"
    if step < 90 * _DAY:
        return "%b %d"
    return "%b %Y"


def _with_minor_ticks(ticks: Sequence[Tick]) -> Sequence[Tick]:
    """Make every second tick a minor one, if there are more than a phone has room for."""
    if len(ticks) <= _TICKS_ON_A_PHONE:
        return ticks
    return [tick._replace(minor=index % 2 == 1) for index, tick in enumerate(ticks)]
