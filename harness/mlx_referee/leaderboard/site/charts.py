"""The site's charts. Their geometry is in percentages, to fit any width with full-size text."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from mlx_referee.formats.records import SessionRecord
from mlx_referee.formats.score import DraftMetrics, Score
from mlx_referee.formats.timings import PhaseEstimates
from mlx_referee.formats.types import SIDES, Side
from mlx_referee.leaderboard.standings import Listing, Measure, Season
from mlx_referee.stats import SessionEstimate

_HOUR, _DAY = 3600, 86_400
_TIME_STEPS = (60, 300, 900, _HOUR, 3 * _HOUR, 6 * _HOUR, _DAY, 2 * _DAY, 7 * _DAY, 14 * _DAY)
_TICKS = 4
MAX_DOTS = 300
_LABEL_CHARACTERS, _LABEL_HEIGHT = 16, 10
_LAST_MOMENT = 32_503_680_000  # the year 3000, so that an axis's margin is still a date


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
    """A dot or a label has one point; a line joins its points; a box lies between its two."""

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
    """Make an axis between two round numbers, around all of the values."""
    low, *_, high = sorted([*values] * 2)
    if high - low <= max(high * 1e-4, 1e-9):
        low, high = low * 0.99, max(high * 1.01, 0.01)
    step = _round_step((high - low) / (_TICKS + 1))
    steps = range(math.floor(low / step), math.ceil(high / step) + 1)
    digits = max(0, -math.floor(math.log10(step)))
    labelled = tuple((n * step, f"{n * step:,.{digits}f}{unit}") for n in steps)
    return Axis(labelled[0][0], labelled[-1][0], labelled)


def count_axis(count: int) -> Axis:
    """Make an axis for things numbered from 1."""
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


def record_chart(season: Season, start: Measure, unit: str) -> Chart | None:
    """Chart the record as steps over the latest entries, and name the holders."""
    ranked = [(item, item.measure) for item in season.listings.values() if item.rank is not None]
    entries = [_dot("entry", item, measure, unit) for item, measure in ranked if measure]
    if not entries:
        return None
    reigns = list(_steps(season, start))
    held = {item.run.id: (item, measure) for _, measure, item in reigns if item}.values()
    holders = [_dot("candidate", item, measure, unit) for item, measure in held]
    moments = [*(dot.points[0][0] for dot in (*entries, *holders)), *(step[0] for step in reigns)]
    x = time_axis(min(moments), max(moments))
    steps = [(x.low, start), *((since, measure) for since, measure, _ in reigns)]
    spans = list(zip(steps, [*(since for since, _ in steps[1:]), x.high], strict=True))
    marks = [
        *(Mark("box", "band", [(since, m.low), (end, m.high)]) for (since, m), end in spans),
        *entries[-MAX_DOTS:],
        Mark("line", "record", [(at, m.value) for (since, m), end in spans for at in (since, end)]),
        *holders,
    ]
    y = value_axis((y for mark in marks for _, y in mark.points), unit)
    marks += _labels([item.run.origin.author for item, _ in held], holders, y)
    path = ", then ".join(f"{measure.value:.3f}" for _, measure in steps[-10:])
    shown = "Ranked entry" if len(entries) <= MAX_DOTS else f"The last {MAX_DOTS} entries"
    legend = [("record", "Confirmed record"), ("band", "Its 95% interval"), ("entry", shown)]
    return Chart("The record over time", f"It was {path}.", x, y, marks, "UTC", legend)


def _steps(season: Season, start: Measure) -> Iterator[tuple[float, Measure, Listing | None]]:
    """Yield a step up at the entry that made it, and a step back down when that happened."""
    latest, seen = 0.0, set()
    for reign in season.reigns:
        holder = season.listings[reign.holder] if reign.holder else None
        moment = holder.run.started if holder and reign.holder not in seen else reign.since
        seen.add(reign.holder)
        # A holder whose review has failed since has no score left to draw.
        if measure := holder.measure if holder else start:
            latest = max(latest, _seconds(moment))
            yield latest, measure, holder


def _dot(style: str, listing: Listing, measure: Measure, unit: str) -> Mark:
    tip = f"{listing.run.origin.author}: {measure.value:.3f}{unit}"
    return Mark("dot", style, [(_seconds(listing.run.started), measure.value)], tip)


def _labels(names: Sequence[str], dots: Sequence[Mark], y: Axis) -> list[Mark]:
    """Name the dots, the latest first, and leave out a name that would overlap another."""
    labels: list[Mark] = []
    for name, dot in reversed(list(zip(names, dots, strict=True))):
        height = y.at(dot.points[0][1])
        if all(abs(height - y.at(other.points[0][1])) >= _LABEL_HEIGHT for other in labels):
            short = name if len(name) <= _LABEL_CHARACTERS else f"{name[: _LABEL_CHARACTERS - 1]}…"
            labels.append(Mark("label", "name", dot.points, short))
    return labels


def run_charts(score: Score, other: str) -> Iterator[Chart]:
    """Chart a score's sessions, if it shows them. `other` names what ran on the baseline's side."""
    if estimates := score.estimates:
        for name, phase in estimates.phases.items():
            if phase.bootstrap and phase.bootstrap.control and phase.bootstrap.current:
                yield _paired(name.title(), phase.bootstrap.control, phase.bootstrap.current, other)
                yield _speedups(name.title(), phase)
    if isinstance(score.metrics, DraftMetrics) and score.metrics.acceptance:
        yield _acceptance(score.metrics.acceptance)


def latency_charts(sessions: Sequence[SessionRecord], other: str) -> Iterator[Chart]:
    """Chart each public case's latencies. A hidden case has no trace."""
    gaps: defaultdict[str, defaultdict[Side, list[list[float]]]]
    gaps = defaultdict(lambda: defaultdict(list))
    for session in sessions:
        for side in SIDES:
            for request in getattr(session, side).requests:
                if request.trace and len(tokens := request.trace.tokens) > 2:
                    times = [1e3 * (b.seconds - a.seconds) for a, b in pairwise(tokens)]
                    gaps[request.trace.case][side].append(times)
    for case, sides in sorted(gaps.items()):
        lines = {side: list(map(median, zip(*runs, strict=False))) for side, runs in sides.items()}
        yield Chart(
            f"{case}, milliseconds a token",
            " ".join(f"The {side}'s median is {median(ms):.3g}." for side, ms in lines.items()),
            count_axis(max(map(len, lines.values()))),
            value_axis([0, *(value for ms in lines.values() for value in ms)]),
            [Mark("line", side, list(enumerate(ms, start=1))) for side, ms in lines.items()],
            "Decode step",
            [("parity", other), ("record", "Candidate")],
        )


def _paired(name: str, control: SessionEstimate, current: SessionEstimate, other: str) -> Chart:
    pairs = list(zip(control.session_means, current.session_means, strict=True))
    marks = []
    for number, (before, after) in enumerate(pairs, start=1):
        marks += [
            Mark("line", "pair", [(number, before), (number, after)]),
            Mark("dot", "baseline", [(number, before)], f"{other}: {before:,.2f}"),
            Mark("dot", "candidate", [(number, after)], f"Candidate: {after:,.2f}"),
        ]
    wins = sum(after > before for before, after in pairs)
    return Chart(
        f"{name}, tokens a second",
        f"The candidate was the faster in {wins} of {len(pairs)} sessions.",
        count_axis(len(pairs)),
        value_axis(rate for pair in pairs for rate in pair),
        marks,
        "Session",
        [("baseline", other), ("candidate", "Candidate")],
    )


def _speedups(name: str, phase: PhaseEstimates) -> Chart:
    x, (low, high) = count_axis(len(phase.session_speedups)), phase.paired.ci95
    dots = enumerate(phase.session_speedups, start=1)
    marks = [
        Mark("box", "band", [(x.low, low), (x.high, high)]),
        Mark("line", "parity", [(x.low, 1), (x.high, 1)]),
        Mark("line", "record", [(x.low, phase.paired.ratio), (x.high, phase.paired.ratio)]),
        *(Mark("dot", "candidate", [dot], f"{dot[1]:.3f}×") for dot in dots),
    ]
    return Chart(
        f"{name} speedup",
        f"It is {phase.paired.ratio:.3f}, with a 95% interval from {low:.3f} to {high:.3f}.",
        x,
        value_axis([1, low, high, *phase.session_speedups], "×"),
        marks,
        "Session",
        [("candidate", "Session"), ("record", "Geometric mean"), ("band", "95% interval")],
    )


def _acceptance(shares: Sequence[float]) -> Chart:
    percents = [100 * share for share in shares]
    return Chart(
        "Acceptance, as a share of steps",
        f"It is {percents[0]:.0f}% at the first position and {percents[-1]:.0f}% at the last.",
        count_axis(len(percents)),
        value_axis([0, 1, *percents], "%"),
        [
            Mark("box", "candidate", [(n - 0.35, 0), (n + 0.35, percent)], f"{percent:.1f}%")
            for n, percent in enumerate(percents, start=1)
        ],
        "Draft position",
    )


def _seconds(timestamp: str) -> float:
    """Parse a time, or return 0: the schema checks its form, not that the day exists."""
    with suppress(ValueError):
        return min(max(datetime.fromisoformat(timestamp).timestamp(), 0), _LAST_MOMENT)
    return 0
