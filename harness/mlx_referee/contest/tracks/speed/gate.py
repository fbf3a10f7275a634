"""The public gate: the public golden, then lengths that are drawn for this run, on both sides."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from mlx_referee.contest.tracks.context import RunContext
from mlx_referee.contest.tracks.runtimes.records import judged_gate, stopped_gate
from mlx_referee.contest.tracks.runtimes.rules import gate_bench
from mlx_referee.contest.tracks.speed.cases import public_sessions
from mlx_referee.contest.tracks.speed.rules import fidelity_rule, warn_about_rules
from mlx_referee.errors import Exit, RunError
from mlx_referee.formats.golden import Case, Golden
from mlx_referee.formats.records import PublicGate
from mlx_referee.formats.types import Mode
from mlx_referee.measure.comparison import Compared
from mlx_referee.measure.diagnosis import diagnose
from mlx_referee.measure.engine import Engine
from mlx_referee.measure.fidelity import FidelityRule, Verdict
from mlx_referee.measure.gate import Requests, answer_both, compare_answers, work_of
from mlx_referee.measure.lengths import draw_scripts
from mlx_referee.measure.runtime import Script


@dataclass(frozen=True)
class GateResult:
    """`verdict` is None if the candidate did not get through the requests."""

    record: PublicGate
    failure: RunError | None
    rule: FidelityRule
    compared: Sequence[Compared] = ()
    verdict: Verdict | None = None
    vocabulary: int = 0


def gate_cases(context: RunContext, golden: Golden, mode: Mode) -> Sequence[Case]:
    """Choose all cases, or on a CPU's quick run one session's. A GPU needs all, and has time."""
    if mode == "quick" and context.machine.device == "cpu":
        return public_sessions(golden, context.challenge.quick)[0]
    return golden.cases


def run_public_gate(
    context: RunContext, candidate: Engine, golden: Golden, mode: Mode, more: Sequence[Script] = ()
) -> GateResult:
    """Check the candidate on the golden, on `more` and at drawn lengths.

    Raises RunError only for trouble that is not the candidate's.
    """
    warn_about_rules(context, golden)
    rule, cases = fidelity_rule(context, golden), gate_cases(context, golden, mode)
    lengths = draw_scripts(context, golden.cases)
    requests: Requests = [*cases, *more, *lengths]
    shown, together = gate_bench(context, mode)
    title = f"Checking against the public golden, and at {len(lengths)} other lengths"
    context.progress.stage(title, work_of(context, requests) * (1 if together else 2))
    answers = answer_both(shown, context.baseline, candidate, requests, rule.seed, together)
    try:
        compared = compare_answers(context, requests, *answers)
    except RunError as error:
        if error.exit is not Exit.FAILED:
            raise
        return GateResult(stopped_gate(getattr(rule, "tolerance", 0)), error, rule)

    skipped = min(len(requests) - len(compared), len(lengths))
    if stopped := answers[0].failure:
        context.progress.warn(
            f"The baseline could not do a prompt of {len(requests[len(compared)].prompt_tokens):,}"
            f" tokens ({stopped.detail.partition(':')[0]}), so {skipped} of the lengths were"
            " skipped. The organiser should check [limits] and workload.question_tokens."
        )
    verdict = rule.judge(compared)
    failure = diagnose(context, compared, verdict.fault) if verdict.fault else None
    if failure is not None and failure.exit is not Exit.FAILED:
        raise failure
    right = _right_steps(compared[: len(cases)], verdict)
    whole = sum(count == len(case.steps) for count, case in zip(right, cases, strict=True))
    record = replace(
        judged_gate(verdict, failure is None, whole, sum(right)),
        lengths_checked=len(lengths) - skipped,
        lengths_skipped=skipped,
    )
    return GateResult(record, failure, rule, compared, verdict, answers[0].readings[0][0].size)


def _right_steps(cases: Sequence[Compared], verdict: Verdict) -> list[int]:
    """Count each case's golden steps that come before the first faulty reply."""
    left = verdict.fault.reply if verdict.fault else None
    counts = []
    for case in cases:
        counts.append(int(case.in_golden[:left].sum()))
        left = left and max(left - len(case.in_golden), 0)
    return counts
