"""From a generate run's records to its gates, floors, score and metrics. Pure."""

import dataclasses
import math
from collections.abc import Mapping

from msgspec.structs import replace

from mlx_referee.contest.tracks.runtimes.noise import noise_of
from mlx_referee.contest.tracks.runtimes.scoring import (
    fidelity_metrics,
    gates_of,
    has_planned_sessions,
    meets_floor,
    scored,
    unscored,
    with_question_metrics,
)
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
from mlx_referee.formats.timings import WorkerRun
from mlx_referee.measure.speedups import (
    paired,
    scenario_ratios,
    scenario_run,
    scenario_speedups,
    side_figures,
)


def weights_of(challenge: Challenge) -> dict[str, float]:
    """Return each scenario's share of the score."""
    total = sum(scenario.weight for scenario in challenge.scenario)
    return {scenario.name: scenario.weight / total for scenario in challenge.scenario}


def assess(challenge: Challenge, records: Records) -> Assessment:
    gates = gates_of(challenge, records, _complete(challenge, records))
    if gates.fidelity == "failed":  # the tokens were right as far as they were checked
        gates = replace(gates, correctness="skipped")
    metrics = with_question_metrics(_untimed_metrics(challenge, records, gates), records, gates)
    if early := unscored(records, metrics, gates):
        return early

    sessions, rules, weights = records.sessions, challenge.score, weights_of(challenge)
    found = scenario_speedups(sessions, weights)

    def speedup(name: str, figure: str, floor: float) -> Speedup:
        estimate = paired(scenario_ratios(sessions, name, figure), sessions)
        passed = meets_floor(challenge, records, found, estimate, floor) if floor else None
        return Speedup(ratio=estimate.ratio, ci95=estimate.ci95, floor=floor, passed_floor=passed)

    scenarios = tuple(
        ScenarioMetrics(
            name=(name := each.name),
            weight=weights[name],
            speedup=speedup(name, "seconds", each.floor),
            first_token=speedup(name, "first_token_seconds", each.first_token_floor),
            between_tokens=speedup(name, "between_tokens_p99_seconds", each.between_tokens_floor),
            baseline=side_figures([scenario_run(s.baseline, name) for s in sessions]),
            candidate=side_figures([scenario_run(s.candidate, name) for s in sessions]),
        )
        for each in challenge.scenario
    )
    floors = [
        f.passed_floor for s in scenarios for f in (s.speedup, s.first_token, s.between_tokens)
    ]
    peak = max(session.candidate.peak_ram_gb for session in sessions)
    metrics = replace(metrics, scenarios=scenarios, peak_ram_gb=peak)
    noise = noise_of(
        found.half_width,
        rules.max_half_width,
        [_weighted_time(session.baseline, weights) for session in sessions],
        [_weighted_time(session.candidate, weights) for session in sessions],
    )
    assessment = scored(challenge, records, found, floors, metrics, gates)
    return dataclasses.replace(assessment, noise=noise)


def _weighted_time(run: WorkerRun, weights: Mapping[str, float]) -> float:
    """Return a side's weighted seconds for each token, since sessions draw different lengths."""
    return math.prod((s.seconds / s.output_tokens) ** weights[s.name] for s in run.scenarios)


def _complete(challenge: Challenge, records: Records) -> bool:
    """Check for exactly the planned sessions, each with every scenario in full on both sides."""
    most = challenge.quick.decode_tokens if records.setup.mode == "quick" else None
    on_gpu = records.setup.machine is not None and records.setup.machine.device != "cpu"
    planned = challenge.scenarios_for(records.setup.mode, on_gpu)
    names = sorted(scenario.name for scenario in challenge.scenario)
    return has_planned_sessions(records) and all(
        [s.name for s in session.baseline.scenarios] == names
        and [s.name for s in session.candidate.scenarios] == names
        and all(_did_the_scenario(scenario, session, most) for scenario in planned)
        for session in records.sessions
    )


def _did_the_scenario(scenario: Scenario, session: SessionRecord, most_tokens: int | None) -> bool:
    """Check that both sides did the same work, in an amount that the scenario could draw."""
    ours, theirs = (
        scenario_run(run, scenario.name) for run in (session.baseline, session.candidate)
    )
    shape = scenario.shape
    fewest, most = (scenario.repeats * shape.concurrency[end] * shape.turns[end] for end in (0, 1))
    shortest, longest = (min(end, most_tokens or end) for end in shape.output_tokens)
    return (
        (ours.requests, ours.output_tokens) == (theirs.requests, theirs.output_tokens)
        and fewest <= ours.requests <= most
        and shortest * ours.requests <= ours.output_tokens <= longest * ours.requests
    )


def _untimed_metrics(challenge: Challenge, records: Records, gates: Gates) -> GenerateMetrics:
    weights = records.transform.candidate if records.transform else None
    metrics = GenerateMetrics(
        passed_correctness=passed_of(gates.correctness),
        weights_hash=weights.sha256 if weights else None,
        **provenance(records),
    )
    if (benchmark := records.benchmark) is None or (gate := benchmark.public_gate) is None:
        return metrics
    timed = [run for session in records.sessions for run in session.candidate.scenarios]
    return replace(
        metrics,
        checked_steps=gate.checked_steps + sum(run.output_tokens for run in timed),
        case_count=gate.case_count + sum(run.requests for run in timed),
        fidelity=fidelity_metrics(challenge, records.setup.machine, gate, benchmark.accuracy),
        sampling=benchmark.sampling,
    )


RULES: ScoringRules = {1: assess, 2: assess}
"""The track came with version 2. A record that names version 1 is scored in the same way."""
