"""From a speed run's records to its score and its metrics. Pure."""

import dataclasses
from functools import partial

from msgspec.structs import asdict, replace

from mlx_referee.contest.tracks.runtimes.scoring import (
    fidelity_metrics,
    gates_of,
    has_planned_sessions,
    meets_floor,
    scored,
    unscored,
    with_question_metrics,
)
from mlx_referee.contest.tracks.runtimes.totals import has_planned_totals
from mlx_referee.contest.tracks.speed.totals import Diagnostics, timings_of
from mlx_referee.contest.tracks.track import Assessment, ScoringRules
from mlx_referee.formats.challenge import Challenge, Plan
from mlx_referee.formats.records import Records
from mlx_referee.formats.score import Gates, SpeedMetrics, passed_of, provenance
from mlx_referee.formats.timings import WorkerRun
from mlx_referee.formats.totals import SpeedFigures
from mlx_referee.stats import significant

DECODE_FLOOR = "score.decode_floor"
PREFILL_FLOOR = "score.prefill_floor"


def assess(challenge: Challenge, records: Records) -> Assessment:
    gates = gates_of(challenge, records, _complete(challenge, records))
    if gates.fidelity == "failed":  # the tokens were right as far as they were checked
        gates = replace(gates, correctness="skipped")
    metrics = with_question_metrics(_untimed_metrics(challenge, records, gates), records, gates)
    if early := unscored(records, metrics, gates):
        return early

    timings = timings_of(challenge, records)
    decode = timings.decode
    prefill = timings.prefill
    meets = partial(meets_floor, challenge, records, overall=timings.overall)
    decode_ok = meets(speedup=decode.estimates.paired, floor=challenge.score.decode_floor)
    prefill_ok = meets(speedup=prefill.estimates.paired, floor=challenge.score.prefill_floor)
    metrics = replace(
        _with_diagnostics(metrics, timings.diagnostics, _session_tokens(records)),
        decode_seconds_per_token=decode.candidate_seconds,
        prefill_seconds_per_token=prefill.candidate_seconds,
        baseline_decode_seconds_per_token=decode.baseline_seconds,
        baseline_prefill_seconds_per_token=prefill.baseline_seconds,
        decode_speedup=decode.estimates.paired.ratio,
        prefill_speedup=prefill.estimates.paired.ratio,
        passed_decode_speedup_floor=decode_ok,
        passed_prefill_speedup_floor=prefill_ok,
    )
    assessment = scored(
        challenge,
        records,
        found=timings.overall,
        floors={DECODE_FLOOR: decode_ok, PREFILL_FLOOR: prefill_ok},
        noise_source=timings.noise_source,
        metrics=metrics,
        gates=gates,
    )
    assert assessment.estimates is not None
    estimates = replace(assessment.estimates, decode=decode.estimates, prefill=prefill.estimates)
    return dataclasses.replace(assessment, estimates=estimates)


def _assess_1(challenge: Challenge, records: Records) -> Assessment:
    """Score by version 1, which reported no logit error, deferred work or noise.

    A fault in fidelity failed correctness too.
    """
    found = assess(challenge, records)
    gates = found.gates
    metrics = replace(found.metrics, fidelity=None, deferred_prefill_seconds=None)
    if gates.fidelity == "failed":
        gates = replace(gates, correctness="failed")
        metrics = replace(metrics, passed_correctness=False)
    return dataclasses.replace(found, gates=gates, metrics=metrics, noise=None)


def _complete(challenge: Challenge, records: Records) -> bool:
    """Check for exactly the planned sessions of this run, with every token on both sides."""
    plan = challenge.plan(records.setup.mode)
    if records.totals:
        return has_planned_totals(records, SpeedFigures) and all(
            shard.requests == shard.sessions * plan.prefills
            and shard.output_tokens == shard.sessions * (plan.decode_tokens + plan.prefills - 1)
            and (records.setup.shard or None not in (shard.decode.margin, shard.prefill.margin))
            for shard in records.figures(SpeedFigures)
        )
    return has_planned_sessions(records) and all(
        len(session.baseline.requests) == len(session.candidate.requests)
        and (len(session.baseline.requests) == plan.prefills or not records.setup.hidden)
        and _did_the_plan(challenge, plan, session.baseline)
        and _did_the_plan(challenge, plan, session.candidate)
        for session in records.sessions
    )


def _did_the_plan(challenge: Challenge, plan: Plan, run: WorkerRun) -> bool:
    prompt = challenge.workload.prompt_tokens
    done = [(r.prompt_tokens, r.output_tokens, r.decode_seconds is not None) for r in run.requests]
    planned = [(prompt, plan.decode_tokens, True)] + [(prompt, 1, False)] * (plan.prefills - 1)
    return sorted(done, reverse=True) == planned[: len(done)] and not run.scenarios


def _untimed_metrics(challenge: Challenge, records: Records, gates: Gates) -> SpeedMetrics:
    weights = records.transform.candidate if records.transform else None
    metrics = SpeedMetrics(
        decode_speedup_floor=challenge.score.decode_floor,
        prefill_speedup_floor=challenge.score.prefill_floor,
        passed_correctness=passed_of(gates.correctness),
        weights_hash=weights.sha256 if weights else None,
        **provenance(records),
    )
    benchmark = records.benchmark
    if benchmark is None or benchmark.public_gate is None:
        return metrics
    gate = benchmark.public_gate
    timed = [request for session in records.sessions for request in session.candidate.requests]
    shards = records.figures(SpeedFigures)
    timed_steps = sum(request.output_tokens for request in timed)
    timed_steps += sum(shard.output_tokens for shard in shards)
    return replace(
        metrics,
        checked_steps=gate.checked_steps + timed_steps,
        case_count=gate.case_count + len(timed) + sum(shard.requests for shard in shards),
        fidelity=fidelity_metrics(challenge, records.setup.machine, gate, benchmark.accuracy),
        passed_decode_speedup_floor=False if DECODE_FLOOR in benchmark.missed_floors else None,
        passed_prefill_speedup_floor=False if PREFILL_FLOOR in benchmark.missed_floors else None,
    )


def _session_tokens(records: Records) -> int:
    """Return the output tokens of one session."""
    if shards := records.figures(SpeedFigures):
        return shards[0].output_tokens // shards[0].sessions
    return sum(request.output_tokens for request in records.sessions[0].candidate.requests)


def _with_diagnostics(metrics: SpeedMetrics, found: Diagnostics, tokens: int) -> SpeedMetrics:
    exact = {**asdict(found.counters), "disk_bytes_read": found.disk_bytes_read}
    means = {name: significant(mean, 2) for name, mean in exact.items() if mean is not None}
    hits = means.get("expert_cache_hits")
    misses = means.get("expert_cache_misses")
    if hits is not None and misses is not None and hits + misses > 0:
        means["expert_hit_rate"] = significant(hits / (hits + misses), 2)
    if "expert_bytes_read" in means:
        means["bandwidth_gb_per_token"] = significant(means["expert_bytes_read"] / 1e9 / tokens, 2)
    return replace(
        metrics,
        peak_ram_gb=found.peak_ram_gb,
        deferred_prefill_seconds=significant(found.deferred_seconds, 2),
        **means,
    )


RULES: ScoringRules = {1: _assess_1, 2: assess, 3: assess}
