"""From records to gates, floors, a score and its metrics. Pure.

A gate that did not run to its end is skipped.
"""

import dataclasses
from collections.abc import Sequence
from statistics import fmean
from typing import TypeVar

from msgspec.structs import asdict, replace

from mlx_referee.contest.tracks.noise import noise_of
from mlx_referee.contest.tracks.track import Assessment, ScoringRules
from mlx_referee.errors import Code
from mlx_referee.formats.challenge import Challenge, Plan
from mlx_referee.formats.identity import Machine
from mlx_referee.formats.records import Accuracy, Outcome, PublicGate, Records
from mlx_referee.formats.score import (
    AnyMetrics,
    Estimates,
    FidelityMetrics,
    Gates,
    Noise,
    RuntimeMetrics,
    SpeedMetrics,
    outcome_of,
    passed_of,
    provenance,
)
from mlx_referee.formats.timings import WorkerRun
from mlx_referee.measure.speedups import decode, deferred, headline, prefill, speedups_of
from mlx_referee.stats import PairedEstimate, significant, weighted_score

M = TypeVar("M", bound=RuntimeMetrics)


def _assess_1(challenge: Challenge, records: Records) -> Assessment:
    gates = gates_of(challenge, records, _complete(challenge, records))
    metrics = with_question_metrics(_untimed_metrics(challenge, records, gates), records, gates)
    if early := unscored(records, metrics, gates):
        return early

    sessions, rules = records.sessions, challenge.score
    found = speedups_of(sessions, rules.weights)
    official, noisy = records.setup.mode == "official", found.half_width > rules.max_half_width
    # Floors are measured from the baseline, so they say nothing about a match with a rival.
    rival = records.setup.digests is not None and records.setup.digests.rival is not None
    decode_ok, prefill_ok = (
        None if rival else meets(phase.paired, floor, official, noisy)
        for phase, floor in (
            (found.decode, rules.decode_floor),
            (found.prefill, rules.prefill_floor),
        )
    )
    shortfalls = [
        Code.BELOW_FLOOR if False in (decode_ok, prefill_ok) else None,
        question_shortfall(records, gates),
        Code.TOO_NOISY if official and noisy else None,
    ]
    baselines, candidates = [s.baseline for s in sessions], [s.candidate for s in sessions]
    return Assessment(
        metrics=replace(
            _with_diagnostics(metrics, candidates),
            decode_seconds_per_token=headline(decode, candidates),
            prefill_seconds_per_token=headline(prefill, candidates),
            baseline_decode_seconds_per_token=headline(decode, baselines),
            baseline_prefill_seconds_per_token=headline(prefill, baselines),
            decode_speedup=found.decode.paired.ratio,
            prefill_speedup=found.prefill.paired.ratio,
            passed_decode_speedup_floor=decode_ok,
            passed_prefill_speedup_floor=prefill_ok,
        ),
        gates=gates,
        estimates=replace(estimates_of(records, noisy), decode=found.decode, prefill=found.prefill),
        value=found.score.ratio,
        ci95=found.score.ci95,
        change=found.change,
        # A proven failure stands, whatever else is left open.
        shortfall=min(filter(None, shortfalls), key=lambda code: code.exit, default=None),
        implausible=found.score.ratio > rules.plausible_up_to,
        over_rival=found.score if rival else None,
    )


def estimates_of(records: Records, too_noisy: bool) -> Estimates:
    waits = [session.settling for session in records.sessions if session.settling]
    return Estimates(
        sessions=len(records.sessions),
        machines=len(records.machines),
        schedule=records.sessions[0].schedule,
        too_noisy=too_noisy,
        waited_seconds=sum(wait.waited_seconds for wait in waits),
        unsettled_sessions=sum(wait.slow or wait.throttled for wait in waits),
    )


def unscored(records: Records, metrics: AnyMetrics, gates: Gates) -> Assessment | None:
    """Return the assessment of a run whose sessions cannot be scored, or not yet."""
    if records.benchmark is None or records.benchmark.failure is not None:
        return Assessment(metrics, gates)
    if gates.correctness != "passed":
        return Assessment(metrics, gates, shortfall=Code.INSUFFICIENT_EVIDENCE)
    shard = records.setup.shard
    if shard and not (records.merge and len(records.machines) == shard.count):
        unmerged = Code.MISSING_SHARD if records.merge else Code.AWAITING_MERGE
        return Assessment(metrics, gates, shortfall=question_shortfall(records, gates) or unmerged)
    return None


def meets(speedup: PairedEstimate, floor: float, official: bool, noisy: bool) -> bool | None:
    """Apply a floor: to the estimate in an official run, noise permitting; else to the interval."""
    if speedup.ci95[1] < floor:
        return False
    if not official or speedup.ci95[0] >= floor:
        return True
    return None if noisy else speedup.ratio >= floor


def _complete(challenge: Challenge, records: Records) -> bool:
    """Check for exactly the planned sessions of this run, with every token on both sides."""
    plan, sessions = challenge.plan(records.setup.mode), records.sessions
    if sorted((s.index, s.shard) for s in sessions) != list(records.planned_sessions().items()):
        return False
    return all(
        session.digests == records.setup.digests
        and len(session.baseline.requests) == len(session.candidate.requests)
        and (len(session.baseline.requests) == plan.prefills or not records.setup.hidden)
        and _did_the_plan(challenge, plan, session.baseline)
        and _did_the_plan(challenge, plan, session.candidate)
        for session in sessions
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
    """The candidate's peak RAM, and its counters as a mean over sessions."""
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


def gates_of(challenge: Challenge, records: Records, sessions_complete: bool) -> Gates:
    benchmark = records.benchmark
    if benchmark is None or benchmark.public_gate is None:
        return Gates()
    failed = benchmark.failure.gate if benchmark.failure else None
    if failed in ("correctness", "fidelity"):
        return Gates(correctness="failed", fidelity="failed" if failed == "fidelity" else "skipped")
    if not (benchmark.public_gate.passed and sessions_complete):
        return Gates()
    first = benchmark.first_token
    answered = records.answers is not None and records.answers.answer_count > 0
    return Gates(
        correctness="passed",
        fidelity="passed",
        first_token=outcome_of(first.pass_count == first.case_count if first else None),
        short_answers="passed" if answered else "skipped",
        semantic=_semantic(challenge, records),
    )


def _semantic(challenge: Challenge, records: Records) -> Outcome:
    """Decide the semantic gate. An answer with no verdict leaves it open, and never fails it."""
    judge, needed = records.judge, challenge.semantic.min_pass_count
    if judge is None or judge.verdict_count == 0:
        return "skipped"
    if records.setup.mode != "official":  # the count is meant for the whole hidden set
        needed = min(needed, judge.case_count)
    if judge.pass_count >= needed:
        return "passed"
    undecided = judge.case_count - judge.verdict_count
    return "failed" if judge.pass_count + undecided < needed else "skipped"


def question_shortfall(records: Records, gates: Gates) -> Code | None:
    first = records.benchmark.first_token if records.benchmark else None
    if (first.case_count if first else 0) != records.setup.question_count:
        return Code.INSUFFICIENT_EVIDENCE
    if gates.first_token == "failed":
        return Code.FIRST_TOKEN
    required = records.setup.asks_questions and records.judge and records.judge.required
    if required and gates.semantic != "passed":
        return Code.SEMANTIC if gates.semantic == "failed" else Code.NO_VERDICT
    return None


def with_question_metrics(metrics: M, records: Records, gates: Gates) -> M:
    if records.benchmark and (first := records.benchmark.first_token):
        metrics = replace(
            metrics,
            gpqa_ttft_passed=passed_of(gates.first_token),
            gpqa_ttft_pass_count=first.pass_count,
            gpqa_ttft_case_count=first.case_count,
            gpqa_ttft_seconds=first.mean_seconds,
            gpqa_ttft_p50_seconds=first.p50_seconds,
            gpqa_ttft_max_seconds=first.max_seconds,
        )
    if (judge := records.judge) and judge.verdict_count:
        metrics = replace(
            metrics,
            semantic_gpqa_passed=passed_of(gates.semantic),
            semantic_gpqa_pass_count=judge.pass_count,
            semantic_gpqa_case_count=judge.verdict_count,
            semantic_gpqa_model=judge.model,
        )
    return metrics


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


def fidelity_metrics(
    challenge: Challenge, machine: Machine | None, gate: PublicGate, accuracy: Accuracy | None
) -> FidelityMetrics | None:
    if accuracy is None or machine is None:
        return None
    rules = challenge.fidelity
    wider = max(gate.tolerance, accuracy.allowed_error) > 1.01 * rules.tolerance  # one is rounded
    return FidelityMetrics(
        **asdict(accuracy),
        rule=rules.rule,
        loosened=rules.rule == "tolerance" and machine.device == "cpu" and wider,
        lengths_checked=gate.lengths_checked,
        lengths_skipped=gate.lengths_skipped,
    )


RULES: ScoringRules = {1: _assess_1, 2: assess}
