"""A comparison in words and table cells, for the terminal, Markdown and HTML alike. Pure."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from mlx_referee.compare import finding_wording
from mlx_referee.compare.conclusion import what_is_missing
from mlx_referee.compare.finding_wording import CheckRow, TitledText
from mlx_referee.formats.comparison import (
    OVERALL,
    PAST_1024,
    SAMPLER,
    Bisection,
    Check,
    ComparedSide,
    Comparison,
    Imported,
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
CHECK_COLUMNS = ("Check", "Verdict", "Ran on", "Covers")
LEGEND = (
    "A speedup above 1 means that HEAD is faster. Pairs are BASE / HEAD. The intervals allow for"
    " the number of rows."
)
_CHECKS = {OVERALL: "All tokens", SAMPLER: "Sampler", PAST_1024: "Past 1,024 tokens"}
_STAGES = {"build": "could not be built", "load": "could not load", "run": "failed while it ran"}


class TableRow(NamedTuple):
    """A cell for each of `COLUMNS`."""

    scenario: str
    speedup: str = ""
    change: str = ""
    tokens_per_second: str = ""
    first_token_ms: str = ""
    between_tokens_ms: str = ""
    memory_gb: str = ""
    same_model: str = ""


@dataclass(frozen=True, kw_only=True)
class Section:
    """One model's part of a report."""

    record: ModelRecord
    results: list[Result]
    rows: list[TableRow]
    check_rows: list[CheckRow]
    facts: list[TitledText]
    checks: list[str]
    details: list[TitledText]


def headline(comparison: Comparison) -> str:
    """Give the verdict, in words of the referee's own."""
    return " ".join([_verdict(comparison), *finding_wording.remarks(comparison)])


def _verdict(comparison: Comparison) -> str:
    if fault := finding_wording.fault_sentence(comparison):
        return f"Failed: {fault}"
    if any(check.outcome == "failed" for model in comparison.models for check in model.checks):
        return "Failed: HEAD is another model."
    troubles = [model.trouble for model in comparison.models if model.trouble]
    if comparison.trouble:
        troubles.insert(0, comparison.trouble)
    for trouble in troubles:
        if trouble.side == "candidate":
            return f"Failed: {trouble_title(trouble)}"
    timed = [row for row in (*comparison.results, *comparison.overall) if row.speedup]
    if too_slow := [row.speedup for row in timed if row.too_slow and row.speedup]:
        slowdown = 1 / min(too_slow) - 1
        return (
            f"Failed: HEAD is slower. It takes up to {slowdown:.1%} longer, and the limit"
            f" is {100 * comparison.max_slowdown:g}%."
        )
    if comparison.status == "incomplete":
        missing = next(
            filter(None, map(what_is_missing, comparison.models)), "a model was not timed."
        )
        return f"Incomplete: {trouble_title(troubles[0]) if troubles else missing}"
    return f"Passed: {finding_wording.pass_clause(comparison)}{_speed_clause(timed)}"


def _speed_clause(timed: list[Result]) -> str:
    if not timed:
        return ". Nothing was timed."
    changes = []
    if faster := sum(row.change == "faster" for row in timed):
        changes.append(f"faster in {faster}")
    if slower := sum(row.change == "slower" for row in timed):
        changes.append(f"slower, but not proven to be over the limit, in {slower}")
    if not changes:
        return ", with no clear change in speed."
    return f". It is {' and '.join(changes)} of {len(timed)} rows."


def trouble_title(trouble: Trouble) -> str:
    if trouble.side is None:
        return "this machine could not finish the comparison."
    what = " the model" if trouble.stage == "load" else ""
    return f"{COMPARED_SIDES[trouble.side]} {_STAGES[trouble.stage]}{what}."


def side_facts(comparison: Comparison) -> list[TitledText]:
    return [
        TitledText("BASE", _side_text(comparison.base)),
        TitledText("HEAD", _side_text(comparison.head)),
    ]


def _side_text(side: ComparedSide) -> str:
    commit = f" at {side.commit[:12]}" if side.commit else ""
    given = "" if side.commit == side.given else side.given
    return f"{given}{commit}, engine {side.engine}".removeprefix(" at ")


def sections(comparison: Comparison) -> list[Section]:
    return [_section(comparison, record) for record in comparison.models]


def _section(comparison: Comparison, record: ModelRecord) -> Section:
    all_results = (*comparison.results, *comparison.overall)
    results = [result for result in all_results if result.model == record.model]
    return Section(
        record=record,
        results=results,
        rows=[_table_row(result) for result in results],
        check_rows=finding_wording.check_rows(record, comparison),
        facts=finding_wording.not_covered(record) + _facts(record),
        checks=[_check_text(check) for check in record.checks if check.name in _CHECKS],
        details=finding_wording.details(record, comparison) + _details(record),
    )


def _facts(record: ModelRecord) -> list[TitledText]:
    facts = []
    for side in SIDES:
        modules = [_module_text(imported) for imported in record.imports if imported.side == side]
        if modules:
            facts.append(TitledText(f"{COMPARED_SIDES[side]} imported", ", ".join(modules)))
    if machine := record.machine:
        timing = f", {len(record.sessions)} paired sessions" if record.sessions else ""
        where = f"{machine.processor}, {machine.cores} cores, {machine.device} ({machine.backend})"
        facts.append(TitledText("Measured on", where + timing))
    for scenario in record.scenarios:
        if scenario.skipped:
            facts.append(TitledText(f"Skipped {scenario.name}", scenario.skipped))
    return facts


def _module_text(imported: Imported) -> str:
    words = [imported.module, imported.version, "(its own)" if imported.own else ""]
    return " ".join(word for word in words if word)


def _details(record: ModelRecord) -> list[TitledText]:
    """Give the reason for each failure. The check of all tokens shows only if no part failed."""
    failed = [check for check in record.checks if check.outcome == "failed"]
    failed_parts = [check for check in failed if check.name != OVERALL]
    details = [
        TitledText(f"Another model: {_check_title(check)}", check.reason)
        for check in failed_parts or failed
    ]
    if record.trouble:
        details.append(TitledText(trouble_title(record.trouble), record.trouble.detail))
    return details


def _check_title(check: Check) -> str:
    return _CHECKS[check.name].lower() if check.name in _CHECKS else f"scenario {check.name}"


def _check_text(check: Check) -> str:
    text = f"{_CHECKS[check.name]}: {check.outcome}."
    if check.error is None or check.base_error is None or check.allowed_error is None:
        return text
    return (
        f"{text} Over {check.tokens:,} tokens, HEAD's logit error is {check.error:.2g} and BASE's"
        f" {check.base_error:.2g}. The limit is {check.allowed_error:.2g}."
    )


def _table_row(result: Result) -> TableRow:
    if result.speedup is None or result.ci95 is None:
        return TableRow(result.scenario, change="skipped", same_model="skipped")
    low, high = result.ci95
    sides = [side for side in (result.base, result.head) if side]
    return TableRow(
        scenario=result.scenario,
        speedup=f"{_ratio(result.speedup)} ({_ratio(low)} to {_ratio(high)})",
        change="too slow" if result.too_slow else result.change,
        tokens_per_second=_pair([side.tokens_per_second for side in sides]),
        first_token_ms=_pair([side.first_token_seconds for side in sides], scale=1000),
        between_tokens_ms=_pair([side.between_tokens_p50_seconds for side in sides], scale=1000),
        memory_gb=_pair([side.peak_ram_gb for side in sides]),
        same_model="yes" if result.same_model else "NO",
    )


def _pair(values: Iterable[float | None], scale: float = 1) -> str:
    return " / ".join(_figure(scale * value) for value in values if value is not None)


def _ratio(value: float) -> str:
    return f"{value:.3f}" if value < 100 else f"{value:.3g}"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def bisection_text(bisection: Bisection) -> TitledText:
    """Return a sentence, and the commits that it speaks of."""
    lines = [f"{suspect.commit} {suspect.subject}" for suspect in bisection.suspects]
    opening = f"Of {bisection.commits:,} commits, the first that is {bisection.fault} is"
    if len(lines) == 1:
        return TitledText(f"{opening}:", lines[0])
    sentence = (
        f"{opening} one of these {len(lines)}. Only the last is sure. The others could not be"
        " built or run, or stayed unclear:"
    )
    return TitledText(sentence, "\n".join(lines))
