"""From the sessions' latencies to a row for each rate. Pure."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Literal

import numpy as np

from mlx_referee.compare.load.limits import SHARE_TO_KEEP, judge_limits, share_within
from mlx_referee.formats.comparison import ModelRecord
from mlx_referee.formats.load import (
    Latencies,
    LatencyRatio,
    LoadResult,
    LoadRun,
    PlannedLoad,
    SideUnderLoad,
    SustainedRates,
    load_name,
)
from mlx_referee.formats.timings import Session
from mlx_referee.formats.types import MAX_AMOUNT
from mlx_referee.measure.speedups import estimate_ratio
from mlx_referee.stats import PairedEstimate, significant, t_critical

Latency = Literal["first token", "between tokens"]
LATENCIES: tuple[Latency, ...] = ("first token", "between tokens")
MEDIAN = 50
KEEPING_UP = 0.9
"""A side keeps up with a rate if it serves this share of it."""
_REQUESTS_FOR_A_TAIL = {99: 500, 95: 100, 90: 50, 75: 20}
"""Each percentile then has five requests beyond it."""
_MOST_DEGREES = 4
"""A tail comes from a few bursts, and a median may lie just where requests begin to queue. So
further sessions do not make the spread of either much better known."""
_RATIOS_IN_A_ROW = 4
_WIDEST_PULL = 30.0
"""In logarithms. With more, an interval might not fit in a float."""


def tail_percentile(requests: int) -> int | None:
    return next((tail for tail, least in _REQUESTS_FOR_A_TAIL.items() if requests >= least), None)


def loaded_sessions(model: ModelRecord) -> list[Session]:
    return [session for session in model.sessions if session.loads]


def measured_rates(model: ModelRecord) -> Sequence[float]:
    return model.load.rates if model.load and loaded_sessions(model) else ()


def load_results(models: Sequence[ModelRecord], false_alarms: float) -> list[LoadResult]:
    """`false_alarms` is for all the ratios together, and again for all the verdicts."""
    rows = [(model, number) for model in models for number in range(len(measured_rates(model)))]
    return [_result(model, number, false_alarms / len(rows)) for model, number in rows]


def _result(model: ModelRecord, number: int, false_alarms: float) -> LoadResult:
    load = model.load
    assert load is not None
    sessions = loaded_sessions(model)
    runs = [session.loads[number] for session in sessions]
    requests = sum(run.requests for run in runs)
    rate = load.rates[number]
    confidence = 1 - false_alarms / _RATIOS_IN_A_ROW
    ratios = [
        _ratio(sessions, number, latency, percentile, confidence)
        for latency in LATENCIES
        for percentile in (MEDIAN, tail_percentile(requests))
        if percentile
    ]
    return LoadResult(
        model=model.model,
        rate=rate,
        requests=requests,
        latencies=tuple(ratios),
        base=_side([run.baseline for run in runs], rate, load),
        head=_side([run.candidate for run in runs], rate, load),
        verdict=judge_limits(runs, load.limits, 1 - false_alarms),
    )


def _ratio(
    sessions: Sequence[Session], number: int, latency: Latency, percentile: int, confidence: float
) -> LatencyRatio:
    """A session has too few requests for a tail of its own, so a percentile is of all together.

    Its interval comes from how far each session pulls the whole, which is a jackknife. Few requests
    decide a percentile, so that is too narrow by luck at times. It is therefore never narrower than
    the sessions' own ratios would make it.
    """
    by_base = [_seconds(session.loads[number].baseline, latency) for session in sessions]
    by_head = [_seconds(session.loads[number].candidate, latency) for session in sessions]

    def pooled(side: Sequence[Sequence[float]], without: int | None = None) -> float:
        kept = [seconds for index, seconds in enumerate(side) if index != without]
        return float(np.percentile(np.concatenate(kept), percentile))

    count = len(sessions)
    base = pooled(by_base)
    head = pooled(by_head)
    without_each = np.log([pooled(by_head, each) / pooled(by_base, each) for each in range(count)])
    pulls = (count - 1) * (without_each.mean() - without_each)
    pulling = np.exp(pulls.clip(-_WIDEST_PULL, _WIDEST_PULL)).tolist()
    own = [pooled([by_head[each]]) / pooled([by_base[each]]) for each in range(count)]
    margin = max(
        estimate_ratio(ratios, sessions, confidence).estimate.margin for ratios in (pulling, own)
    )
    if count - 2 > _MOST_DEGREES:
        margin *= t_critical(_MOST_DEGREES, confidence) / t_critical(count - 2, confidence)
    estimate = PairedEstimate.with_margin(head / base, margin)
    low, high = (min(end, MAX_AMOUNT) for end in estimate.ci95)
    return LatencyRatio(
        latency=latency,
        percentile=percentile,
        base=significant(base, 3),
        head=significant(head, 3),
        ratio=head / base,
        ci95=(low, high),
    )


def _seconds(side: Latencies, latency: Latency) -> Sequence[float]:
    return side.first_token_seconds if latency == "first token" else side.between_tokens_seconds


def _side(schedules: Sequence[Latencies], rate: float, load: PlannedLoad) -> SideUnderLoad:
    requests = sum(len(each.first_token_seconds) for each in schedules)
    served = requests / sum(_serving_seconds(each, rate, load.reply_tokens) for each in schedules)
    within = share_within(schedules, load.limits)
    return SideUnderLoad(
        served_rate=significant(served, 3),
        within_limits=within if load.limits.are_set else None,
        sustains=served >= KEEPING_UP * rate and within >= SHARE_TO_KEEP,
    )


def _serving_seconds(schedule: Latencies, rate: float, reply_tokens: int) -> float:
    """Leave out what its quickest request took, since even an idle side needs that at the end."""
    waits = schedule.first_token_seconds
    quickest = min(
        wait + gap * (reply_tokens - 1)
        for wait, gap in zip(waits, schedule.between_tokens_seconds, strict=True)
    )
    arriving = len(waits) / rate
    excused = min(quickest, arriving / 2)  # in a burst, the quickest is slowed by all the others
    return max(schedule.seconds - excused, arriving)


def sustained_rates(results: Sequence[LoadResult]) -> list[SustainedRates]:
    """Give those of each model that has several rates."""
    sustained = []
    for model in dict.fromkeys(result.model for result in results):
        rows = [result for result in results if result.model == model]
        if len(rows) == 1:
            continue
        by_base = [row.rate for row in takewhile(lambda row: row.base.sustains, rows)]
        by_head = [row.rate for row in takewhile(lambda row: row.head.sustains, rows)]
        base = max(by_base, default=None)
        head = max(by_head, default=None)
        sustained.append(SustainedRates(model=model, base=base, head=head))
    return sustained


def load_faults(model: ModelRecord) -> Iterator[str]:
    """Find what no comparison could have written. `load_results` needs there to be none."""
    rates = list(model.load.rates) if model.load and not model.load.skipped else []
    sessions = loaded_sessions(model)
    if rates != sorted(set(rates)):
        yield "load.rates: they must rise."
    if model.sessions and rates and len(sessions) < 2:
        yield "sessions: at least two must have the load."
    if any([run.rate for run in session.loads] != rates for session in sessions):
        yield "sessions: one has other rates than were planned."
    if not all(_has_every_latency(run) for session in sessions for run in session.loads):
        yield "sessions: both sides must have both latencies of every request."
    checked = {check.name for check in model.checks}
    if not {load_name(rate) for rate in measured_rates(model)} <= checked:
        yield "checks: text that was written under load was not checked."


def _has_every_latency(run: LoadRun) -> bool:
    sides = (run.baseline, run.candidate)
    return all(len(_seconds(side, each)) == run.requests for side in sides for each in LATENCIES)
