"""From a speed run's records to its score and its metrics. Pure."""

import dataclasses
from collections.abc import Sequence
from statistics import fmean

from msgspec.structs import asdict, replace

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
from mlx_referee.errors import Code
from mlx_referee.formats.challenge import Challenge, Plan
from mlx_referee.formats.records import Records
from mlx_referee.formats.score import Gates, Noise, SpeedMetrics, passed_of, provenance
from mlx_referee.formats.timings import WorkerRun
from mlx_referee.measure.speedups import decode, deferred, headline, prefill, speedups_of
from mlx_referee.stats import significant, weighted_score


def _assess_1(challenge: Challenge, records: Records) -> Assessment:
    """Score by version 1 of the rule."""
    gates = gates_of(challenge, records, _complete(challenge, records))
    metrics = with_question_metrics(_untimed_metrics(challenge, records, gates), records, gates)
    if early := unscored(records, metrics, gates):
        return early

    sessions, rules = records.sessions, challenge.score
    found = speedups_of(sessions, rules.weights)
    decode_ok = meets_floor(challenge, records, found, found.decode.paired, rules.decode_floor)
    prefill_ok = meets_floor(challenge, records, found, found.prefill.paired, rules.prefill_floor)
    baselines, candidates = [s.baseline for s in sessions], [s.candidate for s in sessions]
    metrics = replace(
        _with_diagnostics(metrics, candidates),
        decode_seconds_per_token=headline(decode, candidates),
        prefill_seconds_per_token=headline(prefill, candidates),
        baseline_decode_seconds_per_token=headline(decode, baselines),
        baseline_prefill_seconds_per_token=headline(prefill, baselines),
        decode_speedup=found.decode.paired.ratio,
        prefill_speedup=found.prefill.paired.ratio,
        passed_decode_speedup_floor=decode_ok,
        passed_prefill_speedup_floor=prefill_ok,
    )
    assessment = scored(challenge, records, found, (decode_ok, prefill_ok), metrics, gates)
    assert assessment.estimates is not None
    estimates = replace(assessment.estimates, decode=found.decode, prefill=found.prefill)
    return dataclasses.replace(assessment, estimates=estimates)


def _complete(challenge: Challenge, records: Records) -> bool:
    """Check for exactly the planned sessions of this run, with every token on both sides."""
    plan = challenge.plan(records.setup.mode)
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
    return sorted(done, reverse=True) == planned[: len(done)]


def _untimed_metrics(challenge: Challenge, records: Records, gates: Gates) -> SpeedMetrics:
    weights = records.transform.candidate if records.transform else None
    gate = records.benchmark.public_gate if records.benchmark else None
    timed = [request for session in records.sessions for request in session.candidate.requests]
    return SpeedMetrics(
        decode_speedup_floor=challenge.score.decode_floor,
        prefill_speedup_floor=challenge.score.prefill_floor,
        passed_correctness=passed_of(gates.correctness),
        checked_steps=gate.checked_steps + sum(r.output_tokens for r in timed) if gate else None,
        case_count=gate.case_count + len(timed) if gate else None,
        weights_hash=weights.sha256 if weights else None,
        **provenance(records),
    )


def _with_diagnostics(metrics: SpeedMetrics, runs: Sequence[WorkerRun]) -> SpeedMetrics:
    """Add the candidate's peak RAM, and its counters as a mean over sessions."""
    reports = [asdict(run.counters) for run in runs]
    means = {
        name: significant(fmean(report[name] for report in reports), 2)
        for name in reports[0]
        if all(report[name] is not None for report in reports)
    }
    hits, misses = means.get("expert_cache_hits"), means.get("expert_cache_misses")
    if hits is not None and misses is not None and hits + misses > 0:
        means["expert_hit_rate"] = significant(hits / (hits + misses), 2)
    if "expert_bytes_read" in means:
        tokens = sum(request.output_tokens for request in runs[0].requests)
        means["bandwidth_gb_per_token"] = significant(means["expert_bytes_read"] / 1e9 / tokens, 2)
    if None not in (read := [run.disk_bytes_read for run in runs]):
        means["disk_bytes_read"] = significant(fmean(count or 0 for count in read), 2)
    return replace(metrics, peak_ram_gb=max(run.peak_ram_gb for run in runs), **means)


def assess(challenge: Challenge, records: Records) -> Assessment:
    """Score as version 1 does, and also report the logit error, deferred work and noise."""
    found, benchmark = _assess_1(challenge, records), records.benchmark
    gates, metrics = found.gates, found.metrics
    if gates.fidelity == "failed":  # the tokens were right as far as they were checked
        gates = replace(gates, correctness="skipped")
        metrics = replace(metrics, passed_correctness=None)
    if benchmark and benchmark.public_gate:
        figures = records.setup.machine, benchmark.public_gate, benchmark.accuracy
        metrics = replace(metrics, fidelity=fidelity_metrics(challenge, *figures))
    if found.estimates:
        charge = fmean(deferred(session.candidate) for session in records.sessions)
        metrics = replace(metrics, deferred_prefill_seconds=significant(charge, 2))
    noise = _noise(challenge, records) if found.shortfall is Code.TOO_NOISY else None
    return dataclasses.replace(found, gates=gates, metrics=metrics, noise=noise)


def _noise(challenge: Challenge, records: Records) -> Noise:
    rules, sessions = challenge.score, records.sessions

    def time(run: WorkerRun) -> float:
        return weighted_score(headline(decode, [run]), headline(prefill, [run]), **rules.weights)

    return noise_of(
        speedups_of(sessions, rules.weights).half_width,
        rules.max_half_width,
        [time(session.baseline) for session in sessions],
        [time(session.candidate) for session in sessions],
    )


RULES: ScoringRules = {1: _assess_1, 2: assess}
