"""From records to speedups, intervals, floors and a score. Pure."""

from collections.abc import Callable, Sequence
from statistics import fmean, geometric_mean

from msgspec.structs import asdict, replace

from mlx_referee.errors import Code
from mlx_referee.formats.challenge import Challenge, Plan
from mlx_referee.formats.records import Records, SessionRecord, WorkerRun
from mlx_referee.formats.score import (
    Change,
    Estimates,
    Gates,
    PhaseEstimates,
    SpeedMetrics,
    passed_of,
)
from mlx_referee.stats import (
    PairedEstimate,
    paired_estimate,
    ratio_estimate,
    significant,
    weighted_score,
)
from mlx_referee.tracks.speed.outcomes import gates_of, question_shortfall, with_question_metrics
from mlx_referee.tracks.track import Assessment

Phase = Callable[[WorkerRun], list[tuple[int, float]]]
"""The tokens and seconds of each request that has this phase."""


def _decode(run: WorkerRun) -> list[tuple[int, float]]:
    return [(r.output_tokens - 1, r.decode_seconds) for r in run.requests if r.decode_seconds]


def _prefill(run: WorkerRun) -> list[tuple[int, float]]:
    return [(request.prompt_tokens, request.prefill_seconds) for request in run.requests]


def assess(challenge: Challenge, records: Records) -> Assessment:
    gates = gates_of(challenge, records, _complete(challenge, records))
    metrics = with_question_metrics(_untimed_metrics(challenge, records, gates), records, gates)
    if records.benchmark is None or records.benchmark.failure is not None:
        return Assessment(metrics, gates)
    sessions, rules = records.sessions, challenge.score
    if gates.correctness != "passed":
        return Assessment(metrics, gates, shortfall=Code.INSUFFICIENT_EVIDENCE)

    decode, prefill = _estimate(_decode, sessions), _estimate(_prefill, sessions)
    weights = {"decode_weight": rules.decode_weight, "prefill_weight": rules.prefill_weight}
    pairs = zip(decode.session_speedups, prefill.session_speedups, strict=True)
    low, high = paired_estimate([weighted_score(*pair, **weights) for pair in pairs]).ci95
    value = weighted_score(decode.paired.ratio, prefill.paired.ratio, **weights)

    official = records.setup.mode == "official"
    noisy = official and (high - low) / 2 > rules.max_half_width * value
    decode_ok = _meets(decode.paired, rules.decode_floor, official, noisy)
    prefill_ok = _meets(prefill.paired, rules.prefill_floor, official, noisy)
    shortfalls = [
        Code.BELOW_FLOOR if False in (decode_ok, prefill_ok) else None,
        question_shortfall(records, gates),
        Code.TOO_NOISY if noisy else None,
    ]
    # A proven failure stands, whatever else is left open.
    shortfall = min(filter(None, shortfalls), key=lambda code: code.exit, default=None)

    baselines, candidates = [s.baseline for s in sessions], [s.candidate for s in sessions]
    metrics = replace(
        _with_diagnostics(metrics, candidates),
        decode_seconds_per_token=_headline(_decode, candidates),
        prefill_seconds_per_token=_headline(_prefill, candidates),
        baseline_decode_seconds_per_token=_headline(_decode, baselines),
        baseline_prefill_seconds_per_token=_headline(_prefill, baselines),
        decode_speedup=decode.paired.ratio,
        prefill_speedup=prefill.paired.ratio,
        passed_decode_speedup_floor=decode_ok,
        passed_prefill_speedup_floor=prefill_ok,
    )
    estimates = Estimates(
        sessions=len(sessions), schedule=sessions[0].schedule, decode=decode, prefill=prefill
    )
    change: Change = "faster" if low > 1 else "slower" if high < 1 else "unclear"
    return Assessment(metrics, gates, estimates, value, (low, high), change, shortfall)


def _meets(speedup: PairedEstimate, floor: float, official: bool, noisy: bool) -> bool | None:
    """An official run goes by the estimate, noise permitting. Others go by the interval."""
    if speedup.ci95[1] < floor:
        return False
    if not official or speedup.ci95[0] >= floor:
        return True
    return None if noisy else speedup.ratio >= floor


def _complete(challenge: Challenge, records: Records) -> bool:
    """Exactly the planned sessions, of this run, each with every token on both sides."""
    plan, sessions = challenge.plan(records.setup.mode), records.sessions
    if sorted(session.index for session in sessions) != list(range(plan.sessions)):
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
    return done == planned[: len(done)]


def _seconds_per_token(phase: Phase, run: WorkerRun) -> float:
    return sum(seconds for _, seconds in phase(run)) / sum(tokens for tokens, _ in phase(run))


def _headline(phase: Phase, runs: Sequence[WorkerRun]) -> float:
    return geometric_mean(_seconds_per_token(phase, run) for run in runs)


def _estimate(phase: Phase, sessions: Sequence[SessionRecord]) -> PhaseEstimates:
    speedups = tuple(
        _seconds_per_token(phase, session.baseline) / _seconds_per_token(phase, session.candidate)
        for session in sessions
    )
    current = [[tokens / seconds for tokens, seconds in phase(s.candidate)] for s in sessions]
    control = [[tokens / seconds for tokens, seconds in phase(s.baseline)] for s in sessions]
    return PhaseEstimates(
        session_speedups=speedups,
        paired=paired_estimate(speedups),
        bootstrap=ratio_estimate(current, control),
    )


def _untimed_metrics(challenge: Challenge, records: Records, gates: Gates) -> SpeedMetrics:
    setup, digests = records.setup, records.setup.digests
    weights = records.transform.candidate if records.transform else None
    gate = records.benchmark.public_gate if records.benchmark else None
    timed = [request for session in records.sessions for request in session.candidate.requests]
    return SpeedMetrics(
        decode_speedup_floor=challenge.score.decode_floor,
        prefill_speedup_floor=challenge.score.prefill_floor,
        passed_correctness=passed_of(gates.correctness),
        checked_steps=gate.checked_steps + sum(r.output_tokens for r in timed) if gate else None,
        case_count=gate.case_count + len(timed) if gate else None,
        commit=setup.commit,
        timestamp=setup.timestamp,
        harness_hash=digests.harness if digests else None,
        golden_hash=(digests.bundle or digests.golden) if digests else None,
        weights_hash=weights.sha256 if weights else None,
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
    return replace(metrics, peak_ram_gb=max(run.peak_ram_gb for run in runs), **means)
