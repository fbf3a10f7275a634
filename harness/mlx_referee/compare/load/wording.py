"""The load in words and table cells. Pure."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from mlx_referee.compare.load.limits import LEAST_SESSIONS_TO_FAIL, SHARE_TO_KEEP
from mlx_referee.compare.load.results import KEEPING_UP, MEDIAN, loaded_sessions
from mlx_referee.compare.rounding import figure, is_too_wide, percent_down, ratio_with_interval
from mlx_referee.compare.row_names import with_model
from mlx_referee.formats.comparison import Comparison, ModelRecord
from mlx_referee.formats.load import (
    LatencyRatio,
    LoadLimits,
    LoadResult,
    PlannedLoad,
    SideUnderLoad,
    SustainedRates,
)


class LatencyRow(NamedTuple):
    rate: str
    latency: str
    base_ms: str
    head_ms: str
    ratio: str


class RateRow(NamedTuple):
    rate: str
    requests: str
    served: str
    within_limits: str
    verdict: str


class _RatioAtRate(NamedTuple):
    result: LoadResult
    latency: LatencyRatio

    @property
    def low(self) -> float:
        return self.latency.ci95[0]

    @property
    def high(self) -> float:
        return self.latency.ci95[1]


@dataclass(frozen=True, kw_only=True)
class LoadReport:
    """One model's part. All of its text is in words of our own, except `skipped`."""

    skipped: str
    rate_rows: list[RateRow]
    latency_rows: list[LatencyRow]
    lines: list[str]
    heading = "Under load"
    rate_columns = ("Rate/s", "Requests", "Served/s", "Within limits", "Verdict")
    latency_columns = ("Rate", "Latency", "BASE, ms", "HEAD, ms", "HEAD over BASE (95%)")


def load_report(record: ModelRecord, comparison: Comparison) -> LoadReport | None:
    load = record.load
    results = [result for result in comparison.loads if result.model == record.model]
    if load is None or not (results or load.skipped):
        return None
    lines = [_sustained_line(each) for each in comparison.sustained if each.model == record.model]
    return LoadReport(
        skipped=load.skipped or "",
        rate_rows=[_rate_row(result) for result in results],
        latency_rows=[_latency_row(row.rate, each) for row in results for each in row.latencies],
        lines=[*lines, *_explanations(load)] if results else [],
    )


def _rate_row(result: LoadResult) -> RateRow:
    sides = (result.base, result.head)
    has_limits = result.verdict != "no limits"
    return RateRow(
        rate=f"{result.rate:g}",
        requests=f"{result.requests:,}",
        served=" / ".join(figure(side.served_rate) for side in sides),
        within_limits=" / ".join(map(_share, sides)) if has_limits else "",
        verdict=result.verdict,
    )


def _share(side: SideUnderLoad) -> str:
    return percent_down(side.within_limits or 0)


def percentile_name(percentile: int) -> str:
    return "median" if percentile == MEDIAN else f"p{percentile}"


def _latency_row(rate: float, latency: LatencyRatio) -> LatencyRow:
    return LatencyRow(
        rate=f"{rate:g}",
        latency=f"{latency.latency}, {percentile_name(latency.percentile)}",
        base_ms=figure(1000 * latency.base),
        head_ms=figure(1000 * latency.head),
        ratio=_ratio_cell(latency),
    )


def _ratio_cell(latency: LatencyRatio) -> str:
    """Of a very wide interval, give the end that says something, if one does."""
    cell = ratio_with_interval(latency.ratio, latency.ci95)
    low, high = latency.ci95
    if not is_too_wide(latency.ci95):
        return cell
    if low > 1:
        return f"{cell} (over {math.floor(100 * low) / 100:,.2f})"
    if high < 1:
        return f"{cell} (under {math.ceil(100 * high) / 100:.2f})"
    return f"{cell} (unclear)"


def _per_second(rate: float | None) -> str:
    if rate is None:
        return "none of the rates"
    return f"{rate:g} {'request' if rate == 1 else 'requests'} a second"


def _sustained_line(sustained: SustainedRates) -> str:
    return (
        f"The highest rate sustained: by BASE, {_per_second(sustained.base)}; by HEAD,"
        f" {_per_second(sustained.head)}. A side sustains a rate if it serves {KEEPING_UP:.0%} of"
        " it, and keeps any limits."
    )


def _explanations(load: PlannedLoad) -> list[str]:
    shape = (
        f"Requests arrive at random, with prompts of {load.prompt_tokens:,} tokens and replies of"
        f" {load.reply_tokens:,}."
    )
    if load.base_capacity:
        shape += f" Given several at once, BASE served {figure(load.base_capacity)} a second."
    legend = (
        "A first token counts from when its request was due, and the time between tokens is a"
        " request's mean. Pairs are BASE / HEAD, and a ratio above 1 means that HEAD takes longer."
    )
    return [shape, _limits_line(load.limits), legend]


def _limits_line(limits: LoadLimits) -> str:
    if not limits.are_set:
        return "The load fails nothing without --max-first-token or --max-between-tokens."
    parts = []
    if limits.first_token_seconds:
        parts.append(f"{1000 * limits.first_token_seconds:,.10g} ms to the first token")
    if limits.between_tokens_seconds:
        parts.append(f"{1000 * limits.between_tokens_seconds:,.10g} ms between tokens")
    return (
        f"A side keeps the limits if {SHARE_TO_KEEP:.0%} of its requests take at most"
        f" {' and '.join(parts)}. HEAD fails if BASE keeps them, and it is proven not to."
    )


def _place(result: LoadResult, comparison: Comparison) -> str:
    return f"at {_per_second(result.rate)}{with_model(result.model, comparison)}"


def _shares(result: LoadResult) -> str:
    return (
        f"{_share(result.head)} of its requests are within them, and {_share(result.base)} of"
        " BASE's"
    )


def missed_limits_sentence(comparison: Comparison) -> str:
    """Speak of the lowest rate that fails, if any does."""
    for result in comparison.loads:
        if result.verdict == "failed":
            return f"HEAD misses the limits {_place(result, comparison)}: {_shares(result)}."
    return ""


def load_remarks(comparison: Comparison) -> list[str]:
    """Say in the headline of a pass what the load showed."""
    if comparison.status != "passed" or not comparison.loads:
        return []
    return [*_limit_remarks(comparison), _latency_remark(comparison)]


def _limit_remarks(comparison: Comparison) -> list[str]:
    if all(result.verdict == "passed" for result in comparison.loads):
        return ["It keeps the limits under load."]
    remarks = []
    if unclear := [result for result in comparison.loads if result.verdict == "unclear"]:
        result = unclear[0]
        record = next(each for each in comparison.models if each.model == result.model)
        remedy = "more `--time` may settle it"
        if len(loaded_sessions(record)) < LEAST_SESSIONS_TO_FAIL:
            remedy = f"proof takes at least {LEAST_SESSIONS_TO_FAIL} sessions"
        remarks.append(
            f"It may miss the limits {_place(result, comparison)}, where {_shares(result)};"
            f" {remedy}."
        )
    if missed := [result for result in comparison.loads if result.verdict == "already missed"]:
        remarks.append(f"Both sides miss the limits {_place(missed[0], comparison)}.")
    return remarks


def _latency_remark(comparison: Comparison) -> str:
    """Name the largest proven loss, or else the largest proven gain."""
    ratios = [_RatioAtRate(row, each) for row in comparison.loads for each in row.latencies]
    worst = max(ratios, key=lambda each: each.low)
    best = min(ratios, key=lambda each: each.high)
    if worst.low > 1:
        return _change_sentence(worst, f"{percent_down(worst.low - 1)} longer", comparison)
    if best.high < 1:
        return _change_sentence(best, f"{percent_down(1 - best.high)} shorter", comparison)
    return "No change in its latency under load was proven."


def _change_sentence(ratio: _RatioAtRate, change: str, comparison: Comparison) -> str:
    latency = ratio.latency
    what = "to the first token" if latency.latency == "first token" else "between tokens"
    return (
        f"Its {percentile_name(latency.percentile)} time {what} is at least {change}"
        f" {_place(ratio.result, comparison)}."
    )
