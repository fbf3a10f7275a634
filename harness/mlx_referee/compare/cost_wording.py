"""Loading, first requests and peak memory, as rows and for the headline. Pure."""

from typing import NamedTuple

from mlx_referee.compare.finding_wording import joined
from mlx_referee.compare.rounding import figure, is_too_wide, percent, percent_down, percent_up
from mlx_referee.compare.row_names import with_model
from mlx_referee.compare.speed_wording import TOO_FEW_SESSIONS
from mlx_referee.formats.comparison import Comparison, Cost, CostName

_UNITS: dict[CostName, str] = {
    "loading": "s",
    "first request": "s",
    "new lengths": "s",
    "peak memory": "GB",
}
_IN_A_SENTENCE: dict[CostName, str] = {
    "loading": "loading",
    "first request": "the first request",
    "new lengths": "requests of a new length",
    "peak memory": "peak memory",
}


class CostRow(NamedTuple):
    cost: str
    base: str
    head: str
    change: str


def cost_row(cost: Cost) -> CostRow:
    unit = _UNITS[cost.name]
    return CostRow(
        cost=cost.name,
        base=f"{figure(cost.base)} {unit}",
        head=f"{figure(cost.head)} {unit}",
        change=_change(cost),
    )


def _change(cost: Cost) -> str:
    low, high = cost.ci95
    least = _signed(percent_down(low - 1))
    most = _signed(percent_up(high - 1))
    if not is_too_wide(cost.ci95):
        change = f"{_signed(percent(cost.ratio - 1))} ({least} to {most})"
    elif low > 1:
        change = f"at least {least}"
    else:
        change = TOO_FEW_SESSIONS
    return f"{change}, clearly worse" if cost.clearly_worse else change


def _signed(text: str) -> str:
    return text if text.startswith("-") else f"+{text}"


def cost_remarks(comparison: Comparison) -> list[str]:
    """Name each cost that is clearly worse, with the model in which it is surest to be."""
    phrases = []
    for name, words in _IN_A_SENTENCE.items():
        worse = [cost for cost in comparison.costs if cost.name == name and cost.clearly_worse]
        if not worse:
            continue
        worst = max(worse, key=lambda cost: cost.ci95)
        low, _ = worst.ci95
        amount = f"at least {percent_down(low - 1)} more{with_model(worst.model, comparison)}"
        phrases.append(f"{words} ({amount})")
    return [f"HEAD is clearly worse in {joined(phrases)}."] if phrases else []
