"""Writes that release's pages again, word for word, so that a stored one can be compared. Pure."""

from typing import NamedTuple

from mlx_referee.compare.report import inline_code
from mlx_referee.formats.comparison import (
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
from mlx_referee.publish.markdown import fenced
from mlx_referee.storage.templates import render

UNSEALED_RULE_VERSION = 1
_MAX_MARKDOWN = 60_000
_COLUMNS = (
    "Scenario",
    "Speedup (95%)",
    "Change",
    "Tokens/s",
    "First token, ms",
    "Between tokens, ms",
    "Memory, GB",
    "Same model",
)
_LEGEND = (
    "A speedup above 1 means that HEAD is faster. Pairs are BASE / HEAD. The intervals allow for"
    " the number of rows."
)
_CHECKS = {"overall": "All tokens", "sampler": "Sampler", "past-1024": "Past 1,024 tokens"}
_STAGES = {
    "build": "could not be built",
    "load": "could not load the model",
    "run": "failed while it ran",
}


class _UnsealedSection(NamedTuple):
    record: ModelRecord
    results: list[Result]
    rows: list[list[str]]
    facts: list[tuple[str, str]]
    checks: list[str]
    details: list[tuple[str, str]]


def unsealed_markdown(comparison: Comparison) -> str:
    text = _render("report.md", comparison, too_long=False)
    return text if len(text) <= _MAX_MARKDOWN else _render("report.md", comparison, too_long=True)


def unsealed_page(comparison: Comparison) -> str:
    """Leave out any plot."""
    return _render("report.html", comparison, too_long=False)


def _render(name: str, comparison: Comparison, *, too_long: bool) -> str:
    return render(
        f"compare/unsealed/{name}",
        {"fenced": fenced, "code": inline_code},
        comparison=comparison,
        headline=_headline(comparison),
        too_long=too_long,
        sides=[("BASE", _side_text(comparison.base)), ("HEAD", _side_text(comparison.head))],
        bisection_text=_bisection_text,
        sections=[] if too_long else [_section(comparison, each) for each in comparison.models],
        columns=_COLUMNS,
        legend=_LEGEND,
    )


def _headline(comparison: Comparison) -> str:
    rows = [row for row in (*comparison.results, *comparison.overall) if row.speedup]
    possible = [comparison.trouble, *(model.trouble for model in comparison.models)]
    troubles = [trouble for trouble in possible if trouble]
    if comparison.same_model is False:
        return "Failed: HEAD is another model."
    for trouble in troubles:
        if trouble.side == "candidate":
            return f"Failed: {_trouble_title(trouble)}"
    if too_slow := [row.speedup for row in rows if row.too_slow and row.speedup]:
        return (
            f"Failed: HEAD is slower. It takes up to {1 / min(too_slow) - 1:.1%} longer, and the"
            f" limit is {100 * comparison.max_slowdown:g}%."
        )
    if comparison.status == "incomplete":
        reason = _trouble_title(troubles[0]) if troubles else "a model was not timed."
        return f"Incomplete: {reason}"
    changes = []
    if faster := sum(row.change == "faster" for row in rows):
        changes.append(f"faster in {faster}")
    if slower := sum(row.change == "slower" for row in rows):
        changes.append(f"slower, but not proven to be over the limit, in {slower}")
    if not changes:
        return "Passed: HEAD is the same model, with no clear change in speed."
    return f"Passed: HEAD is the same model. It is {' and '.join(changes)} of {len(rows)} rows."


def _trouble_title(trouble: Trouble) -> str:
    if trouble.side is None:
        return "this machine could not finish the comparison."
    return f"{COMPARED_SIDES[trouble.side]} {_STAGES[trouble.stage]}."


def _side_text(side: ComparedSide) -> str:
    commit = f" at {side.commit[:12]}" if side.commit else ""
    given = "" if side.commit == side.given else side.given
    return f"{given}{commit}, engine {side.engine}".removeprefix(" at ")


def _section(comparison: Comparison, record: ModelRecord) -> _UnsealedSection:
    rows = (*comparison.results, *comparison.overall)
    results = [row for row in rows if row.model == record.model]
    return _UnsealedSection(
        record=record,
        results=results,
        rows=[_cells(result) for result in results],
        facts=_facts(record),
        checks=[_check_text(check) for check in record.checks if check.name in _CHECKS],
        details=_details(record),
    )


def _cells(row: Result) -> list[str]:
    if row.speedup is None or row.ci95 is None:
        return [row.scenario, "", "skipped", "", "", "", "", "skipped"]
    low, high = row.ci95
    sides = [side for side in (row.base, row.head) if side]
    return [
        row.scenario,
        f"{_ratio(row.speedup)} ({_ratio(low)} to {_ratio(high)})",
        "too slow" if row.too_slow else row.change,
        _pair([side.tokens_per_second for side in sides]),
        _pair([1000 * side.first_token_seconds for side in sides]),
        _pair([1000 * (side.between_tokens_p50_seconds or 0) for side in sides]),
        _pair([side.peak_ram_gb or 0 for side in sides]),
        "yes" if row.same_model else "NO",
    ]


def _ratio(value: float) -> str:
    return f"{value:.3f}" if value < 100 else f"{value:.3g}"


def _pair(values: list[float]) -> str:
    return " / ".join(f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in values)


def _facts(record: ModelRecord) -> list[tuple[str, str]]:
    facts = []
    for side in SIDES:
        if modules := [_module_text(each) for each in record.imports if each.side == side]:
            facts.append((f"{COMPARED_SIDES[side]} imported", ", ".join(modules)))
    if machine := record.machine:
        timing = f", {len(record.sessions)} paired sessions" if record.sessions else ""
        where = f"{machine.processor}, {machine.cores} cores, {machine.device} ({machine.backend})"
        facts.append(("Measured on", where + timing))
    skipped = [(f"Skipped {each.name}", each.skipped) for each in record.scenarios if each.skipped]
    return facts + skipped


def _module_text(imported: Imported) -> str:
    words = [imported.module, imported.version, "(its own)" if imported.own else ""]
    return " ".join(word for word in words if word)


def _check_text(check: Check) -> str:
    text = f"{_CHECKS[check.name]}: {check.outcome}."
    if check.error is None or check.base_error is None or check.allowed_error is None:
        return text
    return (
        f"{text} Over {check.tokens:,} tokens, HEAD's logit error is {check.error:.2g} and BASE's"
        f" {check.base_error:.2g}. The limit is {check.allowed_error:.2g}."
    )


def _details(record: ModelRecord) -> list[tuple[str, str]]:
    failed = [check for check in record.checks if check.outcome == "failed"]
    failed_parts = [check for check in failed if check.name != "overall"]
    details = []
    for check in failed_parts or failed:
        title = _CHECKS[check.name].lower() if check.name in _CHECKS else f"scenario {check.name}"
        details.append((f"Another model: {title}", check.reason))
    if record.trouble:
        details.append((_trouble_title(record.trouble), record.trouble.detail))
    return details


def _bisection_text(bisection: Bisection) -> tuple[str, str]:
    lines = [f"{suspect.commit} {suspect.subject}" for suspect in bisection.suspects]
    opening = f"Of {bisection.commits:,} commits, the first that is {bisection.fault} is"
    if len(lines) == 1:
        return f"{opening}:", lines[0]
    sentence = (
        f"{opening} one of these {len(lines)}. Only the last is sure. The others could not be"
        " built or run, or stayed unclear:"
    )
    return sentence, "\n".join(lines)
