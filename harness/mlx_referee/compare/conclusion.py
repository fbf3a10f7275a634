"""From what was measured to a comparison's table and verdict. Pure."""

from collections.abc import Collection, Iterator, Sequence
from statistics import geometric_mean

from msgspec.structs import replace

from mlx_referee.formats.comparison import OVERALL, SAMPLER, Check, Comparison, ModelRecord, Result
from mlx_referee.formats.types import MAX_AMOUNT, Status
from mlx_referee.measure.speedups import side_figures
from mlx_referee.stats import paired_estimate

FALSE_ALARMS = 0.05
"""The chance, at most, that any row of a table for two equal sides shows a change."""


def conclude(comparison: Comparison) -> Comparison:
    """Fill in all that follows from the records."""
    models = comparison.models
    rows = sum(count + (count > 1) for count in (len(timed_names(model)) for model in models))
    confidence, bar = 1 - FALSE_ALARMS / max(rows, 1), slowest_allowed(comparison.max_slowdown)
    results = [_row(m, each.name, confidence, bar) for m in models for each in m.scenarios]
    overall = [_row(m, OVERALL, confidence, bar) for m in models if len(timed_names(m)) > 1]
    verdicts = [same_model(model) for model in models]
    same = False if False in verdicts else True if verdicts and all(verdicts) else None
    troubles = list(filter(None, [comparison.trouble, *(model.trouble for model in models)]))
    status: Status = "passed"
    if (
        same is False
        or any(row.too_slow for row in results + overall)
        or any(trouble.side == "candidate" for trouble in troubles)
    ):
        status = "failed"
    elif troubles or same is None or not all(map(timed_names, models)):
        status = "incomplete"
    return replace(
        comparison, status=status, same_model=same, results=tuple(results), overall=tuple(overall)
    )


def looks_too_slow(model: ModelRecord, max_slowdown: float, models: int) -> bool:
    """Say whether more sessions are likely to prove a slowdown that is not yet proven.

    It takes a clearly slower row, or a whole that would be clearly slower if it stood alone. Equal
    sides seldom show either. `models` is how many there will be in the table.
    """
    names, bar = timed_names(model), slowest_allowed(max_slowdown)
    confidence = 1 - FALSE_ALARMS / (models * (len(names) + (len(names) > 1)))
    rows = [_row(model, name, confidence, bar) for name in (*names, OVERALL)]
    if any(row.too_slow for row in rows):
        return False
    rows.append(_row(model, OVERALL, 1 - FALSE_ALARMS, bar))
    return any(row.change == "slower" and (row.speedup or 1) < bar for row in rows)


def slowest_allowed(max_slowdown: float) -> float:
    """Return the speedup of a HEAD that takes longer by exactly the limit."""
    return 1 / (1 + max_slowdown)


def timed_names(model: ModelRecord) -> list[str]:
    return [each.name for each in model.scenarios if model.sessions and each.skipped is None]


def session_speedups(model: ModelRecord, names: Collection[str]) -> list[float]:
    """Return, for each session, the geometric mean over these scenarios."""
    return [
        geometric_mean(
            base.seconds / head.seconds
            for base, head in zip(session.base, session.head, strict=True)
            if base.name in names
        )
        for session in model.sessions
    ]


def same_model(model: ModelRecord) -> bool | None:
    outcomes = {check.name: check.outcome for check in model.checks}
    if "failed" in outcomes.values():
        return False
    return True if outcomes.get(OVERALL) == "passed" else None


def _row(model: ModelRecord, name: str, confidence: float, bar: float) -> Result:
    row, names = Result(model=model.model, scenario=name), timed_names(model)
    if name not in (*names, OVERALL):
        return row
    speedups = session_speedups(model, names if name == OVERALL else [name])
    estimate = paired_estimate(speedups, confidence=confidence)
    low, high = (min(end, MAX_AMOUNT) for end in estimate.ci95)
    row = replace(
        row,
        speedup=estimate.ratio,
        ci95=(low, high),
        change="faster" if low > 1 else "slower" if high < 1 else "unclear",
        too_slow=high < bar,
    )
    if name == OVERALL:
        return replace(row, same_model=same_model(model))
    failed = {check.name for check in model.checks if check.outcome == "failed"}
    return replace(
        row,
        same_model=failed.isdisjoint((name, SAMPLER)),
        base=side_figures([run for s in model.sessions for run in s.base if run.name == name]),
        head=side_figures([run for s in model.sessions for run in s.head if run.name == name]),
    )


def record_faults(models: Sequence[ModelRecord]) -> Iterator[str]:
    """Find records that no comparison could have written. `conclude` needs there to be none."""
    if len({model.model for model in models}) < len(models):
        yield "models: one is there twice."
    for number, model in enumerate(models):
        names, checked = sorted(timed_names(model)), [check.name for check in model.checks]
        asked = [each.name for each in model.scenarios]
        if len({*asked, OVERALL}) <= len(asked) or len(set(checked)) < len(checked):
            yield f"models[{number}]: a name is used twice."
        if len(model.sessions) == 1 or not all(
            [run.name for run in session.base] == [run.name for run in session.head] == names
            and [r.output_tokens for r in session.base] == [r.output_tokens for r in session.head]
            and all(run.output_tokens for run in session.base)
            for session in model.sessions
        ):
            yield f"models[{number}].sessions: both sides must do every scenario, at least twice."
        if names and not {*names, OVERALL} <= set(checked):
            yield f"models[{number}].checks: something was timed that was not checked."
        if any(map(_passes_over_its_limit, model.checks)):
            yield f"models[{number}].checks: one passes with an error over its limit."


def _passes_over_its_limit(check: Check) -> bool:
    return check.outcome == "passed" and (check.error or 0) > (check.allowed_error or 0)
