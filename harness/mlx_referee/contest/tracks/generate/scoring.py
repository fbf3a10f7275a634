"""From a generate run's records to its gates, floors, score and metrics. Pure."""

import math
from functools import partial

from msgspec.structs import replace

from mlx_referee.contest.tracks.generate.totals import (
    FIRST_TOKEN,
    READER_PACE,
    figure_ratios,
    timings_of,
    weights_of,
)
from mlx_referee.contest.tracks.runtimes.scoring import (
    fidelity_metrics,
    gates_of,
    has_planned_sessions,
    has_rival,
    meets_floor,
    scored,
    storable,
    unscored,
    with_question_metrics,
)
from mlx_referee.contest.tracks.runtimes.totals import has_planned_totals
from mlx_referee.contest.tracks.track import Assessment, ScoringRules
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.records import Records, SessionRecord
from mlx_referee.formats.scenarios import Scenario
from mlx_referee.formats.score import (
    Gates,
    GenerateMetrics,
    ScenarioMetrics,
    Speedup,
    passed_of,
    provenance,
)
from mlx_referee.formats.timings import ScenarioRun
from mlx_referee.formats.totals import GenerateFigures
from mlx_referee.stats import PairedEstimate

UNANIMOUS_SESSIONS = 4
"""Where so many all miss a floor, an official run would fail by its estimate too."""


def assess(challenge: Challenge, records: Records, version: int) -> Assessment:
    between_tokens = READER_PACE if version >= 3 else "between_tokens_p99_seconds"
    gates = gates_of(challenge, records, _complete(challenge, records, between_tokens))
    if gates.fidelity == "failed":  # the tokens were right as far as they were checked
        gates = replace(gates, correctness="skipped")
    metrics = with_question_metrics(_untimed_metrics(challenge, records, gates), records, gates)
    if early := unscored(records, metrics, gates):
        return early

    timings = timings_of(challenge, records, between_tokens)
    weights = weights_of(challenge)

    def speedup(estimate: PairedEstimate, floor: float) -> Speedup:
        passed = None
        if floor:
            passed = meets_floor(
                challenge, records, overall=timings.overall, speedup=estimate, floor=floor
            )
        ci95 = storable(estimate).ci95 if math.isfinite(estimate.margin) else None
        return Speedup(ratio=estimate.ratio, ci95=ci95, floor=floor, passed_floor=passed)

    def latency(estimate: PairedEstimate, floor: float, name: str, figure: str) -> Speedup:
        """Delaying one session widens the interval, so it may not hide that all miss the floor."""
        found = speedup(estimate, floor)
        if version < 3 or has_rival(records) or len(records.sessions) < UNANIMOUS_SESSIONS:
            return found
        best = max(figure_ratios(records.sessions, name, figure))
        return replace(found, passed_floor=False) if best < floor else found

    scenarios = []
    floors = {}
    for rules in challenge.scenario:
        found = timings.scenarios[rules.name]
        scenario = ScenarioMetrics(
            name=rules.name,
            weight=weights[rules.name],
            speedup=speedup(found.speedup, rules.floor),
            first_token=latency(
                found.first_token, rules.first_token_floor, rules.name, FIRST_TOKEN
            ),
            between_tokens=latency(
                found.between_tokens, rules.between_tokens_floor, rules.name, between_tokens
            ),
            baseline=found.baseline,
            candidate=found.candidate,
        )
        scenarios.append(scenario)
        floors[f"{rules.name}.floor"] = scenario.speedup.passed_floor
        floors[f"{rules.name}.first_token_floor"] = scenario.first_token.passed_floor
        floors[f"{rules.name}.between_tokens_floor"] = scenario.between_tokens.passed_floor
    metrics = replace(metrics, scenarios=tuple(scenarios), peak_ram_gb=timings.peak_ram_gb)
    return scored(
        challenge,
        records,
        found=timings.overall,
        floors=floors,
        noise_source=timings.noise_source,
        metrics=metrics,
        gates=gates,
    )


def _complete(challenge: Challenge, records: Records, between_tokens: str) -> bool:
    """Check for exactly the planned sessions, each with every scenario in full on both sides."""
    if records.totals:
        return has_planned_totals(records, GenerateFigures) and all(
            [each.name for each in shard.scenarios] == list(weights_of(challenge))
            and (records.setup.shard or None not in [each.margin for each in shard.scenarios])
            for shard in records.figures(GenerateFigures)
        )
    most = challenge.quick.decode_tokens if records.setup.mode == "quick" else None
    on_gpu = records.setup.machine is not None and records.setup.machine.device != "cpu"
    planned = challenge.scenarios_for(records.setup.mode, on_gpu)
    names = sorted(scenario.name for scenario in challenge.scenario)
    sides = [run for session in records.sessions for run in (session.baseline, session.candidate)]
    return (
        has_planned_sessions(records)
        and all([each.name for each in side.scenarios] == names for side in sides)
        and not any(side.requests for side in sides)
        and all(getattr(each, between_tokens) for side in sides for each in side.scenarios)
        and all(
            _did_the_scenario(s, session, most) for s in planned for session in records.sessions
        )
    )


def _did_the_scenario(scenario: Scenario, session: SessionRecord, most_tokens: int | None) -> bool:
    """Check that both sides did the same work, in an amount that the scenario could draw."""
    baseline = session.baseline.scenario(scenario.name)
    candidate = session.candidate.scenario(scenario.name)
    shape = scenario.shape
    fewest = scenario.repeats * shape.concurrency.least * shape.turns.least
    most = scenario.repeats * shape.concurrency.most * shape.turns.most
    shortest, longest = (min(end, most_tokens or end) for end in shape.output_tokens)
    return (
        baseline.requests == candidate.requests
        and baseline.output_tokens == candidate.output_tokens
        and fewest <= baseline.requests <= most
        and shortest * baseline.requests <= baseline.output_tokens <= longest * baseline.requests
    )


def _untimed_metrics(challenge: Challenge, records: Records, gates: Gates) -> GenerateMetrics:
    weights = records.transform.candidate if records.transform else None
    metrics = GenerateMetrics(
        passed_correctness=passed_of(gates.correctness),
        weights_hash=weights.sha256 if weights else None,
        **provenance(records),
    )
    benchmark = records.benchmark
    if benchmark is None or benchmark.public_gate is None:
        return metrics
    gate = benchmark.public_gate
    timed: list[ScenarioRun | GenerateFigures] = [
        *(run for session in records.sessions for run in session.candidate.scenarios),
        *records.figures(GenerateFigures),
    ]
    return replace(
        metrics,
        checked_steps=gate.checked_steps + sum(each.output_tokens for each in timed),
        case_count=gate.case_count + sum(each.requests for each in timed),
        fidelity=fidelity_metrics(challenge, records.setup.machine, gate, benchmark.accuracy),
        sampling=benchmark.sampling,
    )


_assess_2 = partial(assess, version=2)

RULES: ScoringRules = {1: _assess_2, 2: _assess_2, 3: partial(assess, version=3)}
"""The track came with version 2. A record that names version 1 is scored in the same way."""
