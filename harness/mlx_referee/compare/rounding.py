"""Figures as text. A bound is rounded outward, so that the words never claim too much. Pure."""

import math
from collections.abc import Callable

_MOST_SPREAD = 4
"""An interval whose ends differ by more than this factor has no figures worth printing."""
_ROUNDING_ERROR = 9
"""The decimal place from which on a float's digits are only what arithmetic left there."""


def is_too_wide(ci95: tuple[float, float]) -> bool:
    low, high = ci95
    return high > _MOST_SPREAD * low


def percent_up(share: float) -> str:
    return _bound(share, math.ceil)


def percent_down(share: float) -> str:
    return _bound(share, math.floor)


def percent(share: float) -> str:
    """For an estimate, which is no bound."""
    return f"{_rounded(100 * share, 1, round)}%"


def exact_percent(share: float) -> str:
    """For a figure that the user gave."""
    return f"{100 * share:,.10g}%"


def _bound(share: float, rounder: Callable[[float], int]) -> str:
    """A figure under 0.1% has a second decimal, since 0.0% would read as no change."""
    value = 100 * share
    decimals = 2 if 0 < abs(value) < 0.1 else 1
    return f"{_rounded(value, decimals, rounder)}%"


def ratio_with_interval(ratio: float, ci95: tuple[float, float]) -> str:
    """Leave out an interval that is too wide to mean anything."""
    estimate = _rounded(ratio, 3, round)
    if is_too_wide(ci95):
        return estimate
    low, high = ci95
    return f"{estimate} ({_rounded(low, 3, math.floor)} to {_rounded(high, 3, math.ceil)})"


def _rounded(value: float, decimals: int, rounder: Callable[[float], int]) -> str:
    scale = 10**decimals
    steps = rounder(round(value * scale, _ROUNDING_ERROR))
    return f"{steps / scale:,.{decimals}f}"


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if not minutes:
        return f"{rest} s"
    return f"{minutes:,} min {rest} s" if rest else f"{minutes:,} min"
