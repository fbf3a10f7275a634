"""A speed run's timings, summed up from its sessions or read back from its totals. Pure."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean, geometric_mean

from mlx_referee.contest.tracks.runtimes.totals import (
    estimate_from_totals,
    geometric_mean_over_sessions,
    mean_over_sessions,
    noise_source_of_sessions,
    noise_source_of_totals,
    timed_figures,
)
from mlx_referee.formats import scales
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.records import NoiseSource, Records, SessionRecord
from mlx_referee.formats.timings import (
    DECODE,
    PREFILL,
    Bootstrap,
    Counters,
    PhaseEstimates,
    WorkerRun,
)
from mlx_referee.formats.totals import BootstrapTotals, PhaseTotals, SpeedFigures
from mlx_referee.measure.speedups import EstimatedSpeedup, estimate_speedups
from mlx_referee.stats import ratio_estimate, weighted_score


@dataclass(frozen=True)
class PhaseTimings:
    """The times are for a token. They are geometric means, so their ratio is the speedup."""

    estimates: PhaseEstimates
    baseline_seconds: float
    candidate_seconds: float


@dataclass(frozen=True)
class Diagnostics:
    """The candidate's. All but the memory are means over sessions, and None if any lacks them."""

    peak_ram_gb: float
    counters: Counters
    disk_bytes_read: float | None
    deferred_seconds: float

    @classmethod
    def over(
        cls,
        sources: Sequence[WorkerRun] | Sequence[SpeedFigures],
        mean: Callable[[list[float]], float],
    ) -> "Diagnostics":
        """Combine the figures of several sessions, or of several shards."""

        def mean_if_known(values: list[float | None]) -> float | None:
            known = [value for value in values if value is not None]
            return mean(known) if len(known) == len(values) else None

        counters = {
            name: mean_if_known([getattr(each.counters, name) for each in sources])
            for name in Counters.__struct_fields__
        }
        return cls(
            peak_ram_gb=max(each.peak_ram_gb for each in sources),
            counters=Counters(**counters),
            disk_bytes_read=mean_if_known([each.disk_bytes_read for each in sources]),
            deferred_seconds=mean([each.deferred_seconds for each in sources]),
        )


@dataclass(frozen=True)
class SpeedTimings:
    """All that the score and the metrics of a whole run are made from."""

    overall: EstimatedSpeedup
    decode: PhaseTimings
    prefill: PhaseTimings
    diagnostics: Diagnostics
    noise_source: NoiseSource


def weights_of(challenge: Challenge) -> dict[str, float]:
    return {DECODE: challenge.score.decode_weight, PREFILL: challenge.score.prefill_weight}


def timings_of(challenge: Challenge, records: Records) -> SpeedTimings:
    if shards := records.figures(SpeedFigures):
        return _from_totals(challenge, shards)
    sessions = records.sessions
    weights = weights_of(challenge)
    found = estimate_speedups(sessions, weights)
    return SpeedTimings(
        overall=found.overall,
        decode=_phase_timings(DECODE, sessions, found.parts[DECODE]),
        prefill=_phase_timings(PREFILL, sessions, found.parts[PREFILL]),
        diagnostics=Diagnostics.over([session.candidate for session in sessions], fmean),
        noise_source=noise_source_of_sessions(sessions, weights),
    )


def sum_up(records: Records) -> SpeedFigures:
    challenge = records.setup.challenge
    sessions = records.sessions
    runs = [session.candidate for session in sessions]
    requests = [request for run in runs for request in run.requests]
    diagnostics = Diagnostics.over(runs, fmean)
    if records.setup.shard:
        decode = _shards_phase_totals(DECODE, sessions)
        prefill = _shards_phase_totals(PREFILL, sessions)
    else:
        timings = timings_of(challenge, records)
        decode = _phase_totals(timings.decode, challenge.score.decode_floor)
        prefill = _phase_totals(timings.prefill, challenge.score.prefill_floor)
    return SpeedFigures(
        **timed_figures(records, weights_of(challenge)),
        requests=len(requests),
        output_tokens=sum(request.output_tokens for request in requests),
        decode=decode,
        prefill=prefill,
        counters=diagnostics.counters,
        disk_bytes_read=diagnostics.disk_bytes_read,
        deferred_seconds=diagnostics.deferred_seconds,
    )


def _seconds_per_token(phase: str, runs: Sequence[WorkerRun]) -> float:
    return geometric_mean(run.seconds_per_token(phase) for run in runs)


def _tokens_per_second(phase: str, runs: Sequence[WorkerRun]) -> list[list[float]]:
    """Return each request's rate, session by session."""
    return [[each.tokens / each.seconds for each in run.part(phase)] for run in runs]


def _phase_timings(
    phase: str, sessions: Sequence[SessionRecord], speedup: EstimatedSpeedup
) -> PhaseTimings:
    baseline = [session.baseline for session in sessions]
    candidate = [session.candidate for session in sessions]
    published = ratio_estimate(
        current=_tokens_per_second(phase, candidate), control=_tokens_per_second(phase, baseline)
    )
    estimates = PhaseEstimates(
        session_speedups=speedup.by_session,
        paired=speedup.estimate,
        bootstrap=Bootstrap(**vars(published), recomputed=True),
    )
    return PhaseTimings(
        estimates=estimates,
        baseline_seconds=_seconds_per_token(phase, baseline),
        candidate_seconds=_seconds_per_token(phase, candidate),
    )


def _shards_phase_totals(phase: str, sessions: Sequence[SessionRecord]) -> PhaseTotals:
    """A shard has no interval. Rounding against the floor would bias the merged mean."""
    baseline = _seconds_per_token(phase, [session.baseline for session in sessions])
    candidate = _seconds_per_token(phase, [session.candidate for session in sessions])
    return PhaseTotals(
        speedup=scales.SPEEDUP.round(baseline / candidate, bar=None),
        margin=None,
        baseline_tokens_per_second=1 / baseline,
        bootstrap=None,
    )


def _phase_totals(timings: PhaseTimings, floor: float) -> PhaseTotals:
    paired = timings.estimates.paired
    bootstrap = timings.estimates.bootstrap
    assert bootstrap is not None
    speedup = scales.SPEEDUP.round(paired.ratio, bar=floor)
    low, high = bootstrap.ci95
    return PhaseTotals(
        speedup=speedup,
        margin=paired.margin,
        baseline_tokens_per_second=1 / timings.baseline_seconds,
        bootstrap=BootstrapTotals(
            over_speedup=bootstrap.ratio / speedup,
            margin_below=math.log(bootstrap.ratio / low),
            margin_above=math.log(high / bootstrap.ratio),
        ),
    )


def _from_totals(challenge: Challenge, shards: Sequence[SpeedFigures]) -> SpeedTimings:
    scores = [
        weighted_score(shard.decode.speedup, shard.prefill.speedup, **challenge.score.weights)
        for shard in shards
    ]
    return SpeedTimings(
        overall=EstimatedSpeedup(estimate_from_totals(shards, scores, shards[0].margin)),
        decode=_phase_from_totals(shards, [shard.decode for shard in shards]),
        prefill=_phase_from_totals(shards, [shard.prefill for shard in shards]),
        diagnostics=Diagnostics.over(shards, partial(mean_over_sessions, shards)),
        noise_source=noise_source_of_totals(shards, scores),
    )


def _phase_from_totals(
    shards: Sequence[SpeedFigures], phases: Sequence[PhaseTotals]
) -> PhaseTimings:
    """Combine one phase, of which `phases` has each shard's totals."""
    paired = estimate_from_totals(shards, [phase.speedup for phase in phases], phases[0].margin)
    reported = phases[0].bootstrap
    bootstrap = None
    if reported and len(shards) == 1:
        ratio = paired.ratio * reported.over_speedup
        low = ratio * math.exp(-reported.margin_below)
        high = ratio * math.exp(reported.margin_above)
        bootstrap = Bootstrap(ratio=ratio, ci95=(low, high), recomputed=False)
    rates = [phase.baseline_tokens_per_second for phase in phases]
    baseline_seconds = 1 / geometric_mean_over_sessions(shards, rates)
    return PhaseTimings(
        estimates=PhaseEstimates(session_speedups=(), paired=paired, bootstrap=bootstrap),
        baseline_seconds=baseline_seconds,
        candidate_seconds=baseline_seconds / paired.ratio,
    )
