"""From a timed run's records to its gates and floors. Pure.

A gate that did not run to its end is skipped.
"""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from msgspec.structs import asdict, replace

from mlx_referee.contest.tracks.runtimes.totals import SessionCounts
from mlx_referee.contest.tracks.track import Assessment
from mlx_referee.errors import Code
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.identity import Machine
from mlx_referee.formats.records import Accuracy, Failure, NoiseSource, PublicGate, Records
from mlx_referee.formats.score import (
    AnyMetrics,
    Estimates,
    FidelityMetrics,
    Gates,
    Noise,
    RuntimeMetrics,
    outcome_of,
    passed_of,
)
from mlx_referee.formats.totals import TimedFigures
from mlx_referee.formats.types import MAX_AMOUNT, Outcome
from mlx_referee.measure.speedups import EstimatedSpeedup
from mlx_referee.stats import PairedEstimate

M = TypeVar("M", bound=RuntimeMetrics)


def has_rival(records: Records) -> bool:
    return records.setup.digests is not None and records.setup.digests.rival is not None


def has_planned_sessions(records: Records) -> bool:
    """Check for exactly the sessions that this run planned, each on this run's inputs."""
    found = sorted((session.index, session.shard) for session in records.sessions)
    return found == list(records.planned_sessions().items()) and all(
        session.digests == records.setup.digests for session in records.sessions
    )


def unscored(records: Records, metrics: AnyMetrics, gates: Gates) -> Assessment | None:
    """Return the assessment of a run whose sessions cannot be scored, or not yet."""
    if records.benchmark is None or records.benchmark.failure or records.figures_withheld:
        return Assessment(metrics, gates)
    if gates.correctness != "passed":
        return Assessment(metrics, gates, shortfall=Code.INSUFFICIENT_EVIDENCE)
    shard = records.setup.shard
    if shard and not (records.merge and len(records.machines) == shard.count):
        unmerged = Code.MISSING_SHARD if records.merge else Code.AWAITING_MERGE
        shortfall = _question_shortfall(records, gates) or unmerged
        return Assessment(metrics, gates, shortfall=shortfall)
    return None


def scored(
    challenge: Challenge,
    records: Records,
    *,
    found: EstimatedSpeedup,
    floors: Mapping[str, bool | None],
    noise_source: NoiseSource,
    metrics: AnyMetrics,
    gates: Gates,
) -> Assessment:
    """Return the assessment of a whole run. `floors` has what `meets_floor` said, by key."""
    noisy = _too_noisy(challenge, found)
    missed = tuple(key for key, met in floors.items() if met is False)
    shortfalls = []
    if missed:
        shortfalls.append(Code.BELOW_FLOOR)
    if in_the_questions := _question_shortfall(records, gates):
        shortfalls.append(in_the_questions)
    if noisy and records.setup.mode == "official":
        shortfalls.append(Code.TOO_NOISY)
    estimate = storable(found.estimate)
    return Assessment(
        metrics=metrics,
        gates=gates,
        estimates=_estimates(records, noisy),
        value=estimate.ratio,
        ci95=estimate.ci95,
        change=found.change,
        # A proven failure stands, whatever else is left open.
        shortfall=min(shortfalls, key=lambda code: code.exit, default=None),
        implausible=estimate.ratio > challenge.score.plausible_up_to,
        over_rival=estimate if has_rival(records) else None,
        missed_floors=missed,
        noise=Noise(
            half_width=min(found.half_width, MAX_AMOUNT),
            max_half_width=challenge.score.max_half_width,
            source=noise_source,
        ),
    )


def storable(estimate: PairedEstimate) -> PairedEstimate:
    """Cut an interval down to what a file holds. Two sessions that differ widely can exceed it."""
    low, high = estimate.ci95
    return PairedEstimate(estimate.ratio, (low, min(high, MAX_AMOUNT)))


def meets_floor(
    challenge: Challenge,
    records: Records,
    *,
    overall: EstimatedSpeedup,
    speedup: PairedEstimate,
    floor: float,
) -> bool | None:
    """Apply a floor: to the estimate in an official run, noise permitting; else to the interval."""
    if has_rival(records):  # floors are measured from the baseline, so they say nothing here
        return None
    low, high = speedup.ci95
    if high < floor:
        return False
    if records.setup.mode != "official" or low >= floor:
        return True
    return None if _too_noisy(challenge, overall) else speedup.ratio >= floor


def _too_noisy(challenge: Challenge, found: EstimatedSpeedup) -> bool:
    return found.half_width > challenge.score.max_half_width


def _estimates(records: Records, too_noisy: bool) -> Estimates:
    shards: Sequence[TimedFigures | SessionCounts] = records.figures(TimedFigures)
    if not shards:
        shards = [SessionCounts.of(records.sessions)]
    return Estimates(
        sessions=sum(shard.sessions for shard in shards),
        machines=len(records.machines),
        schedule=shards[0].schedule,
        too_noisy=too_noisy,
        waited_seconds=sum(shard.waited_seconds for shard in shards),
        unsettled_sessions=sum(shard.unsettled_sessions for shard in shards),
    )


def gates_of(challenge: Challenge, records: Records, sessions_complete: bool) -> Gates:
    benchmark = records.benchmark
    if benchmark is None or benchmark.public_gate is None:
        return Gates()
    failed = benchmark.failure.gate if benchmark.failure else None
    if failed in ("correctness", "fidelity"):
        return Gates(correctness="failed", fidelity="failed" if failed == "fidelity" else "skipped")
    if records.figures_withheld and records.failure:
        return _gates_before(records.failure, asked=records.setup.question_count > 0)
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


def _gates_before(failure: Failure, asked: bool) -> Gates:
    """Tell the gates' outcomes from a failure's code alone, by the order in which they run."""
    gates = Gates(correctness="passed", fidelity="passed")
    if failure.code is Code.FIRST_TOKEN:
        return replace(gates, first_token="failed")
    if asked:
        gates = replace(gates, first_token="passed")
    if failure.code is Code.SEMANTIC:
        return replace(gates, short_answers="passed", semantic="failed")
    after_every_check = (Code.BELOW_FLOOR, Code.TOO_NOISY, Code.NO_VERDICT)
    return gates if failure.code in after_every_check else Gates()


def _semantic(challenge: Challenge, records: Records) -> Outcome:
    """Decide the semantic gate. An answer with no verdict leaves it open, and never fails it."""
    judge = records.judge
    needed = challenge.semantic.min_pass_count
    if judge is None or judge.verdict_count == 0:
        return "skipped"
    if records.setup.mode != "official":  # the count is meant for the whole hidden set
        needed = min(needed, judge.case_count)
    if judge.pass_count >= needed:
        return "passed"
    undecided = judge.case_count - judge.verdict_count
    return "failed" if judge.pass_count + undecided < needed else "skipped"


def _question_shortfall(records: Records, gates: Gates) -> Code | None:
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
    first = records.benchmark.first_token if records.benchmark else None
    if first:
        metrics = replace(
            metrics,
            gpqa_ttft_passed=passed_of(gates.first_token),
            gpqa_ttft_pass_count=first.pass_count,
            gpqa_ttft_case_count=first.case_count,
            gpqa_ttft_seconds=first.mean_seconds,
            gpqa_ttft_p50_seconds=first.p50_seconds,
            gpqa_ttft_max_seconds=first.max_seconds,
        )
    judge = records.judge
    if judge and judge.verdict_count:
        metrics = replace(
            metrics,
            semantic_gpqa_passed=passed_of(gates.semantic),
            semantic_gpqa_pass_count=judge.pass_count,
            semantic_gpqa_case_count=judge.verdict_count,
            semantic_gpqa_model=judge.model,
        )
    return metrics


def fidelity_metrics(
    challenge: Challenge, machine: Machine | None, gate: PublicGate, accuracy: Accuracy | None
) -> FidelityMetrics | None:
    if accuracy is None or machine is None:
        return None
    rules = challenge.fidelity
    # Only a stored run can have had a tolerance.
    wider = max(gate.tolerance, accuracy.allowed_error) > 1.02 * rules.tolerance  # one is rounded
    return FidelityMetrics(
        **asdict(accuracy),
        rule=rules.rule,
        loosened=rules.rule == "tolerance" and machine.device == "cpu" and wider,
        lengths_checked=gate.lengths_checked,
        lengths_skipped=gate.lengths_skipped,
    )
