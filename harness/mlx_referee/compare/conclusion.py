"""From what was measured to a comparison's table and verdict. Pure."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from mlx_referee.compare.checks.names import PLAIN_PASS
from mlx_referee.compare.costs import costs_of
from mlx_referee.compare.layers.first_divergence import first_divergence
from mlx_referee.compare.load.results import (
    load_faults,
    load_results,
    measured_rates,
    sustained_rates,
)
from mlx_referee.compare.quality.figures import (
    has_enough_tokens,
    is_beyond_rounding,
    is_estimated_over,
    quality_of,
)
from mlx_referee.formats.comparison import (
    FIRST_WITH_COSTS,
    FIRST_WITH_ORDER_CORRECTION,
    FIRST_WITH_WEIGHTED_ROWS,
    OVERALL,
    RULE_VERSION,
    SAMPLER,
    Check,
    CheckFinding,
    CheckVerdict,
    Comparison,
    ModelRecord,
    Result,
    Stop,
)
from mlx_referee.formats.grades import Grade
from mlx_referee.formats.timings import Session
from mlx_referee.formats.types import MAX_AMOUNT, Status
from mlx_referee.measure.speedups import EstimatedSpeedup, estimate_speedups, side_figures

FALSE_ALARMS = 0.05
"""The chance, at most, that any row of a table for two equal sides shows a change."""
STOPPING_ALLOWANCE = 2
"""Sessions that stop on their interval's width tend to stop when luck has narrowed it. So such an
interval is given this many times less chance to miss. `benchmarks.coverage` measures the result."""
MOST_SHARE_WHEN_STOPPING = 0.5
"""`overall` has a share of the false alarms but repeats the other rows, which leaves their table
some room for skewed noise. A lone row has none, so unless its sessions were a fixed count, it gets
no more than this share."""


@dataclass(frozen=True)
class _TableRule:
    """How the rows of one table are judged."""

    models: Sequence[ModelRecord]
    max_slowdown: float
    limits_speed: bool = True
    version: int = RULE_VERSION

    def row(self, model: ModelRecord, name: str) -> Result:
        row = Result(model=model.model, scenario=name)
        timed = timed_names(model)
        if name not in (*timed, OVERALL):
            return row
        scenarios = timed if name == OVERALL else [name]
        share = share_in_table(len(scenarios), self.models, self.version)
        confidence = row_confidence(share, model.stopped_by)
        speedup = speedup_over(model.sessions, scenarios, confidence, self.version)
        low, high = (min(end, MAX_AMOUNT) for end in speedup.estimate.ci95)
        row = replace(
            row,
            speedup=speedup.estimate.ratio,
            ci95=(low, high),
            change=speedup.change,
            too_slow=self.limits_speed and high < slowest_allowed(self.max_slowdown),
        )
        if name == OVERALL:
            return replace(row, same_model=same_model(model))
        failed = {check.name for check in model.checks if check.outcome == "failed"}
        differs = failing_findings(model) or has_a_graded_difference(model)
        return replace(
            row,
            same_model=failed.isdisjoint((name, SAMPLER)) and not differs,
            base=side_figures([session.baseline.scenario(name) for session in model.sessions]),
            head=side_figures([session.candidate.scenario(name) for session in model.sessions]),
        )


def weight_of_rows(scenarios: int) -> int:
    """Sum a model's rows. Each weighs as much as it has scenarios, so `overall` has half."""
    return 2 * scenarios if scenarios > 1 else scenarios


def share_in_table(
    scenarios: int, models: Sequence[ModelRecord], rule_version: int = RULE_VERSION
) -> float:
    """Return the share of FALSE_ALARMS that a row over so many scenarios has."""
    counts = [len(timed_names(model)) for model in models]
    if rule_version < FIRST_WITH_WEIGHTED_ROWS:
        return 1 / sum(count + (count > 1) for count in counts)
    return scenarios / sum(map(weight_of_rows, counts))


def row_confidence(share: float, stopped_by: Stop | None) -> float:
    """Return the confidence of an interval that has this share of FALSE_ALARMS."""
    allowance = STOPPING_ALLOWANCE if stopped_by == "precision" else 1
    most = MOST_SHARE_WHEN_STOPPING if stopped_by in ("precision", "time") else 1
    return 1 - FALSE_ALARMS * min(share, most) / allowance


def conclude(comparison: Comparison) -> Comparison:
    """Fill in all that follows from the records, by the rule that the comparison names."""
    models = comparison.models
    rule = _TableRule(
        models=models,
        max_slowdown=comparison.max_slowdown,
        limits_speed=comparison.limits_speed,
        version=comparison.rule_version,
    )
    results = [rule.row(model, each.name) for model in models for each in model.scenarios]
    overall = [rule.row(model, OVERALL) for model in models if len(timed_names(model)) > 1]
    same = _all_the_same_model(models)
    if any(is_estimated_over(model, comparison.max_kl) for model in models):
        same = False
    troubles = [model.trouble for model in models if model.trouble]
    if comparison.trouble:
        troubles.append(comparison.trouble)
    loads = load_results(models, FALSE_ALARMS)
    misses_its_limits = any(row.verdict == "failed" for row in loads)
    too_slow = misses_its_limits or any(row.too_slow for row in results + overall)
    status: Status = "passed"
    at_fault = any(
        is_at_fault(model, comparison.accept_change, comparison.max_kl) for model in models
    )
    if comparison.self_check and any(
        findings_that_are(model, "already broken") for model in models
    ):
        at_fault = True
    if comparison.interrupted:  # whoever stopped it may have been watching the estimate
        status = "incomplete"
    elif at_fault or too_slow or any(trouble.side == "candidate" for trouble in troubles):
        status = "failed"
    elif troubles or not models or any(map(what_is_missing, models)):
        status = "incomplete"
    comparison = replace(
        comparison, status=status, same_model=same, results=tuple(results), overall=tuple(overall)
    )
    comparison = replace(comparison, loads=tuple(loads), sustained=tuple(sustained_rates(loads)))
    comparison = replace(comparison, divergence=first_divergence(models))
    qualities = [quality_of(model, comparison.max_kl) for model in models]
    comparison = replace(comparison, quality=tuple(filter(None, qualities)))
    if comparison.rule_version < FIRST_WITH_COSTS:
        return comparison
    costs = costs_of(models, FALSE_ALARMS)
    return replace(comparison, costs=tuple(costs), timed_seconds=_timed_seconds(models))


def _timed_seconds(models: Sequence[ModelRecord]) -> float:
    sessions = [session for model in models for session in model.sessions]
    return min(round(sum(session.timed_seconds for session in sessions), 3), MAX_AMOUNT)


def slowest_allowed(max_slowdown: float) -> float:
    """Return the speedup of a HEAD that takes longer by exactly the limit."""
    return 1 / (1 + max_slowdown)


def timed_names(model: ModelRecord) -> list[str]:
    return [each.name for each in model.scenarios if model.sessions and each.skipped is None]


def speedup_over(
    sessions: Sequence[Session],
    scenarios: Collection[str],
    confidence: float = 0.95,
    rule_version: int = RULE_VERSION,
) -> EstimatedSpeedup:
    """Estimate the geometric mean of these scenarios' speedups."""
    weights = dict.fromkeys(scenarios, 1 / len(scenarios))
    corrects_for_order = rule_version >= FIRST_WITH_ORDER_CORRECTION
    return estimate_speedups(sessions, weights, confidence, corrects_for_order).overall


def findings_that_are(model: ModelRecord, *verdicts: CheckVerdict) -> list[CheckFinding]:
    return [finding for finding in model.findings if finding.verdict in verdicts]


def failing_findings(
    model: ModelRecord, accept_change: bool = False, max_kl: float | None = None
) -> list[CheckFinding]:
    changed = [] if accept_change else findings_that_are(model, "changed")
    if is_close_enough(model, max_kl):
        changed = [finding for finding in changed if not finding.graded]
    return findings_that_are(model, "failed") + changed


def has_a_graded_difference(model: ModelRecord) -> bool:
    """A lossy cache shows only in the grade, and a rare token's damage only in the plain pass."""
    if model.grade is None:
        return False
    return is_beyond_rounding(model.grade) or any(finding.graded for finding in model.findings)


def is_close_enough(model: ModelRecord, max_kl: float | None) -> bool:
    quality = quality_of(model, max_kl)
    return bool(quality and quality.under_limit)


def fails_its_grade(model: ModelRecord, accept_change: bool, max_kl: float | None) -> bool:
    differs = has_a_graded_difference(model) or is_estimated_over(model, max_kl)
    return differs and not (accept_change or is_close_enough(model, max_kl))


def is_at_fault(model: ModelRecord, accept_change: bool, max_kl: float | None = None) -> bool:
    return (
        any(check.outcome == "failed" for check in model.checks)
        or bool(failing_findings(model, accept_change, max_kl))
        or fails_its_grade(model, accept_change, max_kl)
    )


def same_model(model: ModelRecord) -> bool | None:
    """A change makes it another model, even if that is accepted. A fix does not."""
    if is_at_fault(model, accept_change=False):
        return False
    if model.graded and model.grade is None:
        return None
    if any(check.name == OVERALL and check.outcome == "passed" for check in model.checks):
        return True
    was_checked = any(finding.verdict != "skipped" for finding in model.findings)
    return True if was_checked and model.trouble is None else None


def what_is_missing(model: ModelRecord) -> str:
    """Say what a pass would still need of this model."""
    if model.load and model.load.skipped:
        return "the load that was asked for could not run."
    if model.timed and not (timed_names(model) or measured_rates(model)):
        return "a model was not timed."
    if any(each.named and each.skipped for each in model.scenarios):
        return "a scenario that was asked for could not run."
    if model.graded and model.grade is None:
        return "a model could not be graded."
    return "a model could not be checked." if same_model(model) is None else ""


def _all_the_same_model(models: Sequence[ModelRecord]) -> bool | None:
    verdicts = [same_model(model) for model in models]
    if False in verdicts:
        return False
    return True if verdicts and all(verdicts) else None


def record_faults(models: Sequence[ModelRecord]) -> Iterator[str]:
    """Find records that no comparison could have written. `conclude` needs there to be none."""
    if len({model.model for model in models}) < len(models):
        yield "models: one is there twice."
    for number, model in enumerate(models):
        timed = sorted(timed_names(model))
        checked = [check.name for check in model.checks]
        rows = [*(each.name for each in model.scenarios), OVERALL]
        if len(set(rows)) < len(rows) or len(set(checked)) < len(checked):
            yield f"models[{number}]: a name is used twice."
        whole = all(_did_the_same_work(session, timed) for session in model.sessions)
        if len(model.sessions) == 1 or not whole:
            yield f"models[{number}].sessions: both sides must do every scenario, at least twice."
        if timed and not {*timed, OVERALL} <= set(checked):
            yield f"models[{number}].checks: something was timed that was not checked."
        if model.sessions and not model.timed:
            yield f"models[{number}].sessions: it was not meant to be timed."
        if any(_contradicts_its_figures(finding) for finding in model.findings):
            yield f"models[{number}].findings: one has a verdict that its figures do not give."
        if any(_passes_over_its_limit(check) for check in model.checks):
            yield f"models[{number}].checks: one passes with an error over its limit."
        for fault in (*_grade_faults(model), *load_faults(model)):
            yield f"models[{number}].{fault}"


def _grade_faults(model: ModelRecord) -> Iterator[str]:
    graded = {(each.check, each.verdict) for each in model.findings if each.graded}
    if graded - {(PLAIN_PASS, "changed")}:
        yield "findings: only a change of the plain pass can be graded."
    if model.base_model is not None and not (model.graded or model.trouble):
        yield "graded: a conversion is always meant to be."
    if model.grade and not _is_whole(model.grade):
        yield "grade: it has too few tokens, or more that agree than it has."
    if any(each.accepted > min(each.drafted, each.written) for each in model.drafts):
        yield "drafts: more were accepted than drafted or written."


def _is_whole(grade: Grade) -> bool:
    is_possible = all(text.agreeing <= text.tokens for text in grade.texts)
    return is_possible and has_enough_tokens(grade)


def _did_the_same_work(session: Session, names: Sequence[str]) -> bool:
    baseline = [(run.name, run.output_tokens) for run in session.baseline.scenarios]
    candidate = [(run.name, run.output_tokens) for run in session.candidate.scenarios]
    return (
        baseline == candidate
        and [name for name, _ in baseline] == list(names)
        and all(tokens > 0 for _, tokens in baseline)
        and not (session.baseline.requests or session.candidate.requests)
    )


def _contradicts_its_figures(finding: CheckFinding) -> bool:
    if finding.error is None or finding.allowed_error is None:
        return False
    if finding.verdict in ("failed", "changed"):
        return finding.error < finding.allowed_error
    return finding.verdict in ("passed", "new") and finding.error > finding.allowed_error


def _passes_over_its_limit(check: Check) -> bool:
    return check.outcome == "passed" and (check.error or 0) > (check.allowed_error or 0)
