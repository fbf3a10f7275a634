"""What each side pays apart from its steady speed: loading, first requests and memory. Pure."""

from collections.abc import Callable, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from mlx_referee.formats.comparison import Cost, CostName, ModelRecord
from mlx_referee.formats.timings import Session
from mlx_referee.formats.types import MAX_AMOUNT
from mlx_referee.measure.speedups import estimate_ratio
from mlx_referee.stats import significant

CLEARLY_WORSE = 1.05
"""A cost is that if the whole of its interval is above this ratio."""


class _Paid(NamedTuple):
    """One cost in one session. It is None or 0 if it was not measured."""

    base: float | None
    head: float | None


def _loading(session: Session) -> _Paid:
    return _Paid(session.baseline.load_seconds, session.candidate.load_seconds)


def _first_request(session: Session) -> _Paid:
    first = session.first_requests
    return _Paid(first.baseline_seconds, first.candidate_seconds) if first else _Paid(None, None)


def _new_lengths(session: Session) -> _Paid:
    """Take all of a worker's opening, in which it first meets each scenario's lengths."""
    if session.first_requests is None:
        return _Paid(None, None)
    return _Paid(session.baseline.warm_up_seconds, session.candidate.warm_up_seconds)


def _peak_memory(session: Session) -> _Paid:
    return _Paid(session.baseline.peak_ram_gb, session.candidate.peak_ram_gb)


_COSTS: dict[CostName, Callable[[Session], _Paid]] = {
    "loading": _loading,
    "first request": _first_request,
    "new lengths": _new_lengths,
    "peak memory": _peak_memory,
}


def costs_of(models: Sequence[ModelRecord], false_alarms: float) -> list[Cost]:
    """Give each cost that all of a model's sessions have. `false_alarms` is for all together."""
    measured = [
        (model, name)
        for model in models
        for name, paid_in in _COSTS.items()
        if model.sessions and all(all(paid_in(session)) for session in model.sessions)
    ]
    return [_cost(model, name, 1 - false_alarms / len(measured)) for model, name in measured]


def _cost(model: ModelRecord, name: CostName, confidence: float) -> Cost:
    paid = [_COSTS[name](session) for session in model.sessions]
    by_base = [each.base for each in paid if each.base]
    by_head = [each.head for each in paid if each.head]
    ratios = [head / base for base, head in zip(by_base, by_head, strict=True)]
    estimate = estimate_ratio(ratios, model.sessions, confidence).estimate
    low, high = (min(end, MAX_AMOUNT) for end in estimate.ci95)
    return Cost(
        model=model.model,
        name=name,
        base=significant(geometric_mean(by_base), 3),
        head=significant(geometric_mean(by_head), 3),
        ratio=estimate.ratio,
        ci95=(low, high),
        clearly_worse=low > CLEARLY_WORSE,
    )
