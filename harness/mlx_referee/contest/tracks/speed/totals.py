"""A speed run's timings, summed up from its sessions or read back from its totals. Pure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from msgspec.structs import asdict

from mlx_referee.contest.tracks.runtimes.noise import noise_source
from mlx_referee.contest.tracks.runtimes.totals import (
    estimate_from_totals,
    geometric_mean_over_sessions,
    mean_over_sessions,
    noise_source_of_totals,
    timed_figures,
)
from mlx_referee.formats import scales
from mlx_referee.formats.challenge import Scoring
from mlx_referee.formats.records import NoiseSource, Records, SessionRecord
from mlx_referee.formats.timings import Bootstrap, Counters, PhaseEstimates, WorkerRun
from mlx_referee.formats.totals import BootstrapTotals, PhaseTotals, SpeedFigures
from mlx_referee.measure.speedups import (
    Phase,
    Speedups,
    decode,
    deferred,
    headline,
    prefill,
    speedups_of,
)
from mlx_referee.stats import PairedEstimate, weighted_score


@dataclass(frozen=True)
class SecondsPerToken:
    baseline: float
    candidate: float


@dataclass(frozen=True)
class Diagnostics:
    """The candidate's. All but the memory are means over sessions, and None if any lacks them."""

    peak_ram_gb: float
    counters: Counters
    disk_bytes_read: float | None
    deferred_seconds: float


@dataclass(frozen=True)
class SpeedTimings:
    """All that the score and the metrics of a whole run are made from."""

    speedups: Speedups
    decode: SecondsPerToken
    prefill: SecondsPerToken
    diagnostics: Diagnostics
    noise_source: NoiseSource


def timings_of(rules: Scoring, records: Records) -> SpeedTimings:
    if shards := records.figures(SpeedFigures):
        return _from_totals(rules, shards)
    sessions = records.sessions
    return SpeedTimings(
        speedups=speedups_of(sessions, rules.weights),
        decode=_seconds_per_token(decode, sessions),
        prefill=_seconds_per_token(prefill, sessions),
        diagnostics=_diagnostics([session.candidate for session in sessions]),
        noise_source=noise_source(
            [_weighted_time(rules, session.baseline) for session in sessions],
            [_weighted_time(rules, session.candidate) for session in sessions],
        ),
    )


def sum_up(records: Records) -> SpeedFigures:
    rules = records.setup.challenge.score
    sessions = records.sessions
    found = None if records.setup.shard else speedups_of(sessions, rules.weights)
    runs = [session.candidate for session in sessions]
    requests = [request for run in runs for request in run.requests]
    diagnostics = _diagnostics(runs)
    return SpeedFigures(
        **timed_figures(
            records,
            found,
            baseline_times=[_weighted_time(rules, session.baseline) for session in sessions],
            candidate_times=[_weighted_time(rules, run) for run in runs],
        ),
        requests=len(requests),
        output_tokens=sum(request.output_tokens for request in requests),
        decode=_phase_totals(decode, sessions, found.decode if found else None, rules.decode_floor),
        prefill=_phase_totals(
            prefill, sessions, found.prefill if found else None, rules.prefill_floor
        ),
        counters=diagnostics.counters,
        disk_bytes_read=diagnostics.disk_bytes_read,
        deferred_seconds=diagnostics.deferred_seconds,
    )


def _seconds_per_token(phase: Phase, sessions: Sequence[SessionRecord]) -> SecondsPerToken:
    return SecondsPerToken(
        baseline=headline(phase, [session.baseline for session in sessions]),
        candidate=headline(phase, [session.candidate for session in sessions]),
    )


def _weighted_time(rules: Scoring, run: WorkerRun) -> float:
    return weighted_score(headline(decode, [run]), headline(prefill, [run]), **rules.weights)


def _diagnostics(runs: Sequence[WorkerRun]) -> Diagnostics:
    def mean(values: list[float | None]) -> float | None:
        return None if None in values else fmean(value or 0 for value in values)

    reports = [asdict(run.counters) for run in runs]
    return Diagnostics(
        peak_ram_gb=max(run.peak_ram_gb for run in runs),
        counters=Counters(**{name: mean([each[name] for each in reports]) for name in reports[0]}),
        disk_bytes_read=mean([run.disk_bytes_read for run in runs]),
        deferred_seconds=fmean(map(deferred, runs)),
    )


def _phase_totals(
    phase: Phase, sessions: Sequence[SessionRecord], found: PhaseEstimates | None, floor: float
) -> PhaseTotals:
    seconds = _seconds_per_token(phase, sessions)
    exact = found.paired.ratio if found else seconds.baseline / seconds.candidate
    speedup = scales.SPEEDUP.round(exact, bar=floor if found else None)
    bootstrap = None
    if found and found.bootstrap:
        ratio = found.bootstrap.ratio
        low, high = found.bootstrap.ci95
        bootstrap = BootstrapTotals(
            over_speedup=ratio / speedup,
            margin_below=math.log(ratio / low),
            margin_above=math.log(high / ratio),
        )
    return PhaseTotals(
        speedup=speedup,
        margin=found.paired.margin if found else None,
        baseline_tokens_per_second=1 / seconds.baseline,
        bootstrap=bootstrap,
    )


def _from_totals(rules: Scoring, shards: Sequence[SpeedFigures]) -> SpeedTimings:
    def mean(values: list[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return mean_over_sessions(shards, known) if len(known) == len(shards) else None

    decoding = [shard.decode for shard in shards]
    prefilling = [shard.prefill for shard in shards]
    scores = [weighted_score(s.decode.speedup, s.prefill.speedup, **rules.weights) for s in shards]
    speedups = Speedups(
        session_scores=(),
        score=estimate_from_totals(shards, scores, shards[0].margin),
        decode=_phase_estimates(shards, decoding),
        prefill=_phase_estimates(shards, prefilling),
    )
    reports = [asdict(shard.counters) for shard in shards]
    return SpeedTimings(
        speedups=speedups,
        decode=_seconds_from_totals(shards, decoding, speedups.decode.paired),
        prefill=_seconds_from_totals(shards, prefilling, speedups.prefill.paired),
        diagnostics=Diagnostics(
            peak_ram_gb=max(shard.peak_ram_gb for shard in shards),
            counters=Counters(**{n: mean([each[n] for each in reports]) for n in reports[0]}),
            disk_bytes_read=mean([shard.disk_bytes_read for shard in shards]),
            deferred_seconds=mean_over_sessions(shards, [s.deferred_seconds for s in shards]),
        ),
        noise_source=noise_source_of_totals(shards, scores),
    )


def _phase_estimates(
    shards: Sequence[SpeedFigures], phases: Sequence[PhaseTotals]
) -> PhaseEstimates:
    paired = estimate_from_totals(shards, [phase.speedup for phase in phases], phases[0].margin)
    bootstrap = None
    if len(shards) == 1 and (reported := phases[0].bootstrap):
        ratio = paired.ratio * reported.over_speedup
        ends = ratio * math.exp(-reported.margin_below), ratio * math.exp(reported.margin_above)
        bootstrap = Bootstrap(ratio=ratio, ci95=ends, recomputed=False)
    return PhaseEstimates(session_speedups=(), paired=paired, bootstrap=bootstrap)


def _seconds_from_totals(
    shards: Sequence[SpeedFigures], phases: Sequence[PhaseTotals], speedup: PairedEstimate
) -> SecondsPerToken:
    rates = [phase.baseline_tokens_per_second for phase in phases]
    baseline = 1 / geometric_mean_over_sessions(shards, rates)
    return SecondsPerToken(baseline=baseline, candidate=baseline / speedup.ratio)
