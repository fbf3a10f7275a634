"""The site's charts: the record over time, and a run's sessions, drafts and latencies."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from mlx_referee.formats.records import SessionRecord
from mlx_referee.formats.score import DraftMetrics, Score
from mlx_referee.formats.timings import PhaseEstimates, Trace
from mlx_referee.formats.types import SIDES, Side
from mlx_referee.leaderboard.standings import Listing, MeasuredValue, Season
from mlx_referee.publish.charts.axes import count_axis, linear_axis, time_axis
from mlx_referee.publish.charts.drawing import Chart, ChartNote
from mlx_referee.publish.charts.series import (
    Band,
    Bars,
    Dots,
    Extent,
    Intervals,
    Level,
    Line,
    Point,
    StepLine,
    StepNumbers,
    y_values,
)
from mlx_referee.stats import SessionEstimate

MAX_DOTS = 300
_RECORDS_IN_SUMMARY = 10
_RECORDS_IN_KEY = 4
_LAST_MOMENT = 32_503_680_000  # the year 3000, so that an axis's margin is still a date


class _RecordChange(NamedTuple):
    since: str
    measure: MeasuredValue
    holder: Listing | None

    @property
    def moment(self) -> float:
        return _seconds(self.since)


def record_chart(season: Season, start: MeasuredValue, unit: str) -> Chart | None:
    """Chart the record as steps over the latest entries, with a key to its latest holders."""
    entries = [
        _entry_point(listing, listing.measure, listing.run.started, unit)
        for listing in season.listings.values()
        if listing.rank is not None and listing.measure
    ]
    if not entries:
        return None
    changes = list(_record_changes(season, start))
    holders = []
    notes = []
    for change in changes:
        if change.holder:
            holder = _entry_point(change.holder, change.measure, change.since, unit)
            holders.append(holder)
            facts = f"{change.measure.value:.3f}{unit} from {change.since[:10]}"
            notes.append(ChartNote(str(len(holders)), change.holder.title, holder.link, facts))
    numbers = [
        holder._replace(text=note.label) for holder, note in zip(holders, notes, strict=True)
    ]
    latest_numbers = list(reversed(numbers[-_RECORDS_IN_KEY:]))  # of two that overlap, it stays

    moments = [entry.x for entry in entries]
    moments += [change.moment for change in changes]
    x = time_axis(min(moments), max(moments))
    records = [Point(x.low, start.value)]
    intervals = [Extent(x.low, start.low, start.high)]
    for change in changes:
        records.append(Point(change.moment, change.measure.value))
        intervals.append(Extent(change.moment, change.measure.low, change.measure.high))
    entries_name = "Ranked entry" if len(entries) <= MAX_DOTS else f"The last {MAX_DOTS} entries"
    series = [
        Dots(entries[-MAX_DOTS:], name=entries_name, muted=True),
        StepLine(records, name="Confirmed record" if changes else "Starting line"),
        Band(intervals, name="Its 95% interval" if changes else ""),
        Dots(holders),
        StepNumbers(latest_numbers),
    ]
    history = ", then ".join(f"{record.y:.3f}" for record in records[-_RECORDS_IN_SUMMARY:])
    return Chart(
        title="The record over time",
        summary=f"It was {history}.",
        x=x,
        x_title=f"UTC, from {datetime.fromtimestamp(min(moments), UTC):%Y-%m-%d}",
        y=linear_axis(y_values(series), unit=unit),
        series=series,
        notes=notes[-_RECORDS_IN_KEY:],
    )


def _record_changes(season: Season, start: MeasuredValue) -> Iterator[_RecordChange]:
    """Yield a step for each change of holder. It is dated by the confirmation, not the entry."""
    for reign in season.reigns:
        holder = season.listings[reign.holder] if reign.holder else None
        measure = holder.measure if holder else start
        if measure:  # a holder whose review has failed since has no score left to draw
            yield _RecordChange(reign.since, measure, holder)


def _entry_point(listing: Listing, measure: MeasuredValue, timestamp: str, unit: str) -> Point:
    return Point(
        x=_seconds(timestamp),
        y=measure.value,
        text=f"{listing.title}, by {listing.run.origin.author}: {measure.value:.3f}{unit}",
        link=f"runs/{listing.run.id}.html",
    )


def _seconds(timestamp: str) -> float:
    """Parse a time, or return 0: the schema checks its form, not that the day exists."""
    try:
        seconds = datetime.fromisoformat(timestamp).timestamp()
    except ValueError:
        return 0
    return min(max(seconds, 0), _LAST_MOMENT)


def run_charts(score: Score, baseline_name: str) -> Iterator[Chart]:
    """Chart a score's sessions, if it shows them. `baseline_name` says what ran on that side."""
    phases = score.estimates.phases if score.estimates else {}
    for name, phase in phases.items():
        if phase.bootstrap and phase.bootstrap.control and phase.bootstrap.current:
            yield _rate_chart(
                name.title(),
                baseline=phase.bootstrap.control,
                candidate=phase.bootstrap.current,
                baseline_name=baseline_name,
            )
            yield _speedup_chart(name.title(), phase)
    if isinstance(score.metrics, DraftMetrics) and score.metrics.acceptance:
        yield _acceptance_chart(score.metrics.acceptance)


def _rate_chart(
    phase_name: str, *, baseline: SessionEstimate, candidate: SessionEstimate, baseline_name: str
) -> Chart:
    baseline_points = _rate_points(baseline)
    candidate_points = _rate_points(candidate)
    gaps = []
    wins = 0
    for baseline_point, candidate_point in zip(baseline_points, candidate_points, strict=True):
        slower, faster = sorted((baseline_point.y, candidate_point.y))
        gaps.append(Extent(baseline_point.x, slower, faster))
        if candidate_point.y > baseline_point.y:
            wins += 1
    series = [
        Intervals(gaps, muted=True),
        Dots(baseline_points, name=baseline_name, muted=True),
        Dots(candidate_points, name="Candidate"),
    ]
    return Chart(
        title=f"{phase_name}, tokens a second",
        summary=f"The candidate was the faster in {wins} of {len(gaps)} sessions.",
        x=count_axis(len(gaps)),
        x_title="Session",
        y=linear_axis(y_values(series)),
        series=series,
        notes=[_figures(baseline_name, baseline_points), _figures("Candidate", candidate_points)],
    )


def _figures(label: str, points: Sequence[Point]) -> ChartNote:
    return ChartNote(label, "; ".join(point.text for point in points))


def _rate_points(estimate: SessionEstimate) -> list[Point]:
    return [
        Point(session, rate, f"{rate:,.2f}")
        for session, rate in enumerate(estimate.session_means, start=1)
    ]


def _speedup_chart(phase_name: str, phase: PhaseEstimates) -> Chart:
    x = count_axis(len(phase.session_speedups))
    mean = phase.paired.ratio
    low, high = phase.paired.ci95
    sessions = [
        Point(session, speedup, f"{speedup:.3f}×")
        for session, speedup in enumerate(phase.session_speedups, start=1)
    ]
    series = [
        Band([Extent(x.low, low, high)], name="95% interval"),
        Level(1, muted=True),
        Level(mean, name="Geometric mean"),
        Dots(sessions, name="Session"),
    ]
    return Chart(
        title=f"{phase_name} speedup",
        summary=f"It is {mean:.3f}, with a 95% interval from {low:.3f} to {high:.3f}.",
        x=x,
        x_title="Session",
        y=linear_axis(y_values(series), unit="×"),
        series=series,
        notes=[_figures("Sessions", sessions)],
    )


def _acceptance_chart(shares: Sequence[float]) -> Chart:
    percents = [100 * share for share in shares]
    bars = [
        Point(position, percent, f"{percent:.1f}%")
        for position, percent in enumerate(percents, start=1)
    ]
    return Chart(
        title="Acceptance, as a share of steps",
        summary=(
            f"It is {percents[0]:.0f}% at the first position and {percents[-1]:.0f}% at the last."
        ),
        x=count_axis(len(bars)),
        x_title="Draft position",
        y=linear_axis([0, 1, *percents], unit="%"),
        series=[Bars(bars)],
        notes=[_figures("By position", bars)],
    )


def latency_charts(sessions: Sequence[SessionRecord], baseline_name: str) -> Iterator[Chart]:
    """Chart each public case's latencies. A hidden case has no trace."""
    traces_by_case: defaultdict[str, dict[Side, list[Trace]]] = defaultdict(dict)
    for session in sessions:
        for side in SIDES:
            for request in getattr(session, side).requests:
                trace = request.trace
                if trace and len(trace.tokens) > 2:
                    traces_by_case[trace.case].setdefault(side, []).append(trace)
    for case in sorted(traces_by_case):
        yield _latency_chart(case, traces_by_case[case], baseline_name)


def _latency_chart(case: str, traces_by_side: dict[Side, list[Trace]], baseline_name: str) -> Chart:
    lines = []
    sentences = []
    notes = []
    for side, traces in traces_by_side.items():
        latencies = _median_latencies_ms(traces)
        points = [Point(step, latency) for step, latency in enumerate(latencies, start=1)]
        name = baseline_name if side == "baseline" else "Candidate"
        lines.append(Line(points, name=name, muted=side == "baseline"))
        notes.append(ChartNote(name, f"median {median(latencies):.3g} ms"))
        sentences.append(f"The {side}'s median is {median(latencies):.3g}.")
    return Chart(
        title=f"{case}, milliseconds a token",
        summary=" ".join(sentences),
        x=count_axis(max(len(line.points) for line in lines)),
        x_title="Decode step",
        y=linear_axis([0, *y_values(lines)]),
        series=lines,
        notes=notes,
    )


def _median_latencies_ms(traces: Sequence[Trace]) -> list[float]:
    """Give the median time of each decode step that all of the traces have."""
    latencies_by_trace = [
        [1000 * (token.seconds - previous.seconds) for previous, token in pairwise(trace.tokens)]
        for trace in traces
    ]
    steps = min(len(latencies) for latencies in latencies_by_trace)
    return [median(latencies[step] for latencies in latencies_by_trace) for step in range(steps)]
