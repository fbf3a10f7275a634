"""A comparison in words and table cells, for the terminal, Markdown and HTML alike. Pure."""

from dataclasses import dataclass

from mlx_referee.formats.comparison import (
    OVERALL,
    PAST_1024,
    SAMPLER,
    Bisection,
    Check,
    Comparison,
    ModelRecord,
    Result,
    Trouble,
)
from mlx_referee.formats.types import COMPARED_SIDES, SIDES

COLUMNS = (
    "Scenario",
    "Speedup (95%)",
    "Change",
    "Tokens/s",
    "First token, ms",
    "Between tokens, ms",
    "Memory, GB",
    "Same model",
)
LEGEND = (
    "A speedup above 1 means that HEAD is faster. Pairs are BASE / HEAD. The intervals allow for"
    " the number of rows."
)
_CHECKS = {OVERALL: "All tokens", SAMPLER: "Sampler", PAST_1024: "Past 1,024 tokens"}
_STAGES = {"build": "could not be built", "load": "could not load", "run": "failed while it ran"}


@dataclass(frozen=True)
class Section:
    """One model's part of a report. `facts` and `details` hold text that a stranger chose."""

    record: ModelRecord
    results: list[Result]
    rows: list[tuple[str, ...]]
    facts: list[tuple[str, str]]
    checks: list[str]
    details: list[tuple[str, str]]


def headline(comparison: Comparison) -> str:
    """Give the verdict, in words of the referee's own."""
    rows = [row for row in (*comparison.results, *comparison.overall) if row.speedup]
    troubles = [t for t in (comparison.trouble, *(m.trouble for m in comparison.models)) if t]
    if comparison.same_model is False:
        return "Failed: HEAD is another model."
    if trouble := next((each for each in troubles if each.side == "candidate"), None):
        return f"Failed: {trouble_title(trouble)}"
    if slow := [row.speedup for row in rows if row.too_slow and row.speedup]:
        return (
            f"Failed: HEAD is slower. It takes up to {1 / min(slow) - 1:.1%} longer, and the limit"
            f" is {100 * comparison.max_slowdown:g}%."
        )
    if comparison.status == "incomplete":
        return f"Incomplete: {trouble_title(troubles[0]) if troubles else 'a model was not timed.'}"
    faster, slower = (sum(row.change == way for row in rows) for way in ("faster", "slower"))
    changes = [f"faster in {faster}"] if faster else []
    changes += [f"slower, but not proven to be over the limit, in {slower}"] if slower else []
    if not changes:
        return "Passed: HEAD is the same model, with no clear change in speed."
    return f"Passed: HEAD is the same model. It is {' and '.join(changes)} of {len(rows)} rows."


def trouble_title(trouble: Trouble) -> str:
    if trouble.side is None:
        return "this machine could not finish the comparison."
    what = " the model" if trouble.stage == "load" else ""
    return f"{COMPARED_SIDES[trouble.side]} {_STAGES[trouble.stage]}{what}."


def side_facts(comparison: Comparison) -> list[tuple[str, str]]:
    facts = []
    for name, side in (("BASE", comparison.base), ("HEAD", comparison.head)):
        commit = f" at {side.commit[:12]}" if side.commit else ""
        given = "" if side.commit == side.given else side.given
        facts.append((name, f"{given}{commit}, engine {side.engine}".removeprefix(" at ")))
    return facts


def sections(comparison: Comparison) -> list[Section]:
    return [_section(comparison, record) for record in comparison.models]


def _section(comparison: Comparison, record: ModelRecord) -> Section:
    results = [r for r in (*comparison.results, *comparison.overall) if r.model == record.model]
    facts = [
        (f"{COMPARED_SIDES[side]} imported", ", ".join(imported))
        for side in SIDES
        if (imported := _imported(record, side))
    ]
    if machine := record.machine:
        timing = f", {len(record.sessions)} paired sessions" if record.sessions else ""
        where = f"{machine.processor}, {machine.cores} cores, {machine.device} ({machine.backend})"
        facts.append(("Measured on", where + timing))
    facts += [(f"Skipped {s.name}", s.skipped) for s in record.scenarios if s.skipped]
    failed = [check for check in record.checks if check.outcome == "failed"]
    parts = [check for check in failed if check.name != OVERALL]
    details = [(f"Another model: {_title(check)}", check.reason) for check in parts or failed]
    if record.trouble:
        details.append((trouble_title(record.trouble), record.trouble.detail))
    checks = [_check_text(check) for check in record.checks if check.name in _CHECKS]
    return Section(record, results, [_cells(r) for r in results], facts, checks, details)


def _imported(record: ModelRecord, side: str) -> list[str]:
    return [
        " ".join(filter(None, (each.module, each.version, "(its own)" if each.own else "")))
        for each in record.imports
        if each.side == side
    ]


def _title(check: Check) -> str:
    return _CHECKS[check.name].lower() if check.name in _CHECKS else f"scenario {check.name}"


def _check_text(check: Check) -> str:
    text = f"{_CHECKS[check.name]}: {check.outcome}."
    if check.error is None or check.base_error is None or check.allowed_error is None:
        return text
    return (
        f"{text} Over {check.tokens:,} tokens, HEAD's logit error is {check.error:.2g} and BASE's"
        f" {check.base_error:.2g}. The limit is {check.allowed_error:.2g}."
    )


def _cells(row: Result) -> tuple[str, ...]:
    if row.speedup is None or row.ci95 is None:
        return (row.scenario, "", "skipped", "", "", "", "", "skipped")
    scales = {
        "tokens_per_second": 1,
        "first_token_seconds": 1000,
        "between_tokens_p50_seconds": 1000,
        "peak_ram_gb": 1,
    }
    pairs = [
        " / ".join(_figure(scale * getattr(side, key)) for side in (row.base, row.head) if side)
        for key, scale in scales.items()
    ]
    speedup = f"{_ratio(row.speedup)} ({_ratio(row.ci95[0])} to {_ratio(row.ci95[1])})"
    change = "too slow" if row.too_slow else row.change
    return (row.scenario, speedup, change, *pairs, "yes" if row.same_model else "NO")


def _ratio(value: float) -> str:
    return f"{value:.3f}" if value < 100 else f"{value:.3g}"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def bisection_text(bisection: Bisection) -> tuple[str, str]:
    """Return a sentence, and the commits that it speaks of."""
    lines = [f"{each.commit} {each.subject}" for each in bisection.suspects]
    among = f"Of {bisection.commits:,} commits, the first that is {bisection.fault} is"
    if len(lines) == 1:
        return f"{among}:", lines[0]
    reason = "The others could not be built or run, or stayed unclear"
    return f"{among} one of these {len(lines)}. Only the last is sure. {reason}:", "\n".join(lines)
