"""A generate run's timings, summed up from its sessions or read back from its totals. Pure."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from mlx_referee.contest.tracks.runtimes.totals import (
    estimate_from_totals,
    geometric_mean_over_sessions,
    noise_source_of_sessions,
    noise_source_of_totals,
    timed_figures,
)
from mlx_referee.formats import scales
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.records import NoiseSource, Records, SessionRecord
from mlx_referee.formats.scales import Scale
from mlx_referee.formats.scenarios import Scenario
from mlx_referee.formats.timings import SideFigures
from mlx_referee.formats.totals import GenerateFigures, ScenarioTotals
from mlx_referee.measure.speedups import (
    EstimatedSpeedup,
    estimate_ratio,
    estimate_speedups,
    side_figures,
)
from mlx_referee.stats import PairedEstimate, significant

FIRST_TOKEN = "first_token_seconds"
READER_PACE = "reader_pace_seconds"


@dataclass(frozen=True)
class ScenarioTimings:
    speedup: PairedEstimate
    first_token: PairedEstimate
    between_tokens: PairedEstimate
    baseline: SideFigures
    candidate: SideFigures


@dataclass(frozen=True)
class GenerateTimings:
    """All that the score and the metrics of a whole run are made from."""

    overall: EstimatedSpeedup
    scenarios: Mapping[str, ScenarioTimings]
    peak_ram_gb: float
    noise_source: NoiseSource


def weights_of(challenge: Challenge) -> dict[str, float]:
    """Return each scenario's share of the score."""
    total = sum(scenario.weight for scenario in challenge.scenario)
    return {scenario.name: scenario.weight / total for scenario in challenge.scenario}


def figure_ratios(sessions: Sequence[SessionRecord], name: str, figure: str) -> list[float]:
    """Return a figure of the baseline's in a scenario over the candidate's, for each session."""
    return [
        getattr(session.baseline.scenario(name), figure)
        / getattr(session.candidate.scenario(name), figure)
        for session in sessions
    ]


def timings_of(challenge: Challenge, records: Records, between_tokens: str) -> GenerateTimings:
    """`between_tokens` names the figure of a session on which that floor rests."""
    weights = weights_of(challenge)
    if shards := records.figures(GenerateFigures):
        return _from_totals(shards, weights)
    sessions = records.sessions
    found = estimate_speedups(sessions, weights)

    def latency(name: str, figure: str) -> PairedEstimate:
        return estimate_ratio(figure_ratios(sessions, name, figure), sessions).estimate

    def scenario(name: str) -> ScenarioTimings:
        return ScenarioTimings(
            speedup=found.parts[name].estimate,
            first_token=latency(name, FIRST_TOKEN),
            between_tokens=latency(name, between_tokens),
            baseline=side_figures([each.baseline.scenario(name) for each in sessions]),
            candidate=side_figures([each.candidate.scenario(name) for each in sessions]),
        )

    return GenerateTimings(
        overall=found.overall,
        scenarios={name: scenario(name) for name in weights},
        peak_ram_gb=max(session.candidate.peak_ram_gb for session in sessions),
        noise_source=noise_source_of_sessions(sessions, weights),
    )


def sum_up(records: Records) -> GenerateFigures:
    challenge = records.setup.challenge
    sessions = records.sessions
    whole = records.setup.shard is None
    runs = [run for session in sessions for run in session.candidate.scenarios]
    return GenerateFigures(
        **timed_figures(records, weights_of(challenge)),
        requests=sum(run.requests for run in runs),
        output_tokens=sum(run.output_tokens for run in runs),
        scenarios=tuple(_scenario_totals(each, sessions, whole) for each in challenge.scenario),
    )


def _scenario_totals(
    scenario: Scenario, sessions: Sequence[SessionRecord], whole: bool
) -> ScenarioTotals:
    name = scenario.name
    speedups = figure_ratios(sessions, name, "seconds")
    first_token = geometric_mean(figure_ratios(sessions, name, FIRST_TOKEN))
    reader_pace = geometric_mean(figure_ratios(sessions, name, READER_PACE))
    baseline = side_figures([session.baseline.scenario(name) for session in sessions])
    candidate = side_figures([session.candidate.scenario(name) for session in sessions])

    def rounded(scale: Scale, speedup: float, floor: float) -> float:
        return scale.round(speedup, bar=floor if whole else None)  # a bar would bias a merged mean

    return ScenarioTotals(
        name=name,
        speedup=rounded(scales.SCENARIO_SPEEDUP, geometric_mean(speedups), scenario.floor),
        margin=estimate_ratio(speedups, sessions).estimate.margin if whole else None,
        first_token_speedup=rounded(
            scales.LATENCY_SPEEDUP, first_token, scenario.first_token_floor
        ),
        reader_pace_speedup=rounded(
            scales.LATENCY_SPEEDUP, reader_pace, scenario.between_tokens_floor
        ),
        baseline_tokens_per_second=baseline.tokens_per_second,
        baseline_first_token_seconds=baseline.first_token_seconds,
        baseline_longest_gap_seconds=baseline.longest_gap_seconds or 0,
        longest_gap_seconds=candidate.longest_gap_seconds or 0,
    )


def _from_totals(
    shards: Sequence[GenerateFigures], weights: Mapping[str, float]
) -> GenerateTimings:
    scores = [
        math.prod(each.speedup ** weights[each.name] for each in shard.scenarios)
        for shard in shards
    ]
    by_scenario = zip(*(shard.scenarios for shard in shards), strict=True)
    return GenerateTimings(
        overall=EstimatedSpeedup(estimate_from_totals(shards, scores, shards[0].margin)),
        scenarios={totals[0].name: _scenario_from_totals(shards, totals) for totals in by_scenario},
        peak_ram_gb=max(shard.peak_ram_gb for shard in shards),
        noise_source=noise_source_of_totals(shards, scores),
    )


def _scenario_from_totals(
    shards: Sequence[GenerateFigures], totals: Sequence[ScenarioTotals]
) -> ScenarioTimings:
    """Combine one scenario, of which `totals` has each shard's."""
    speedup = estimate_from_totals(shards, [each.speedup for each in totals], totals[0].margin)
    first_token = estimate_from_totals(shards, [each.first_token_speedup for each in totals], None)
    reader_pace = estimate_from_totals(shards, [each.reader_pace_speedup for each in totals], None)
    rates = [each.baseline_tokens_per_second for each in totals]
    waits = [each.baseline_first_token_seconds for each in totals]
    rate = geometric_mean_over_sessions(shards, rates)
    wait = geometric_mean_over_sessions(shards, waits)
    return ScenarioTimings(
        speedup=speedup,
        first_token=first_token,
        between_tokens=reader_pace,
        baseline=SideFigures(
            tokens_per_second=rate,
            first_token_seconds=significant(wait, 2),
            longest_gap_seconds=max(each.baseline_longest_gap_seconds for each in totals),
        ),
        candidate=SideFigures(
            tokens_per_second=rate * speedup.ratio,
            first_token_seconds=significant(wait / first_token.ratio, 2),
            longest_gap_seconds=max(each.longest_gap_seconds for each in totals),
        ),
    )
