"""A comparison in words and table cells, for the terminal, Markdown and HTML alike. Pure."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from mlx_referee.compare import finding_wording, speed_wording, text_check_wording
from mlx_referee.compare.conclusion import fails_its_grade, what_is_missing
from mlx_referee.compare.cost_wording import CostRow, cost_remarks, cost_row
from mlx_referee.compare.finding_wording import CheckRow, TitledText
from mlx_referee.compare.layers.wording import LayerReport, divergence_remarks, layer_report
from mlx_referee.compare.load.wording import (
    LoadReport,
    load_remarks,
    load_report,
    missed_limits_sentence,
)
from mlx_referee.compare.option_wording import option_lines, option_remarks
from mlx_referee.compare.quality.wording import grade_remarks, position_line
from mlx_referee.compare.rounding import figure, ratio_with_interval
from mlx_referee.compare.row_names import model_label
from mlx_referee.compare.stop_wording import interrupt_sentence, stop_sentences
from mlx_referee.formats.comparison import (
    Bisection,
    ComparedSide,
    Comparison,
    Cost,
    Imported,
    ModelRecord,
    Result,
    Trouble,
)
from mlx_referee.formats.timings import SideFigures
from mlx_referee.formats.types import COMPARED_SIDES, SIDES

SPEED_COLUMNS = ("Scenario", "Speedup (95%)", "Change", "Same model")
FIGURE_COLUMNS = ("Scenario", "Tokens/s", "First token, ms", "Between tokens, ms", "Memory, GB")
COST_COLUMNS = ("Cost", "BASE", "HEAD", "Change (95%)")
CHECK_COLUMNS = ("Check", "Verdict", "Ran on", "Covers")
DIFFERENCE_HEADING = "In detail"
LEGEND = (
    "A speedup above 1 means that HEAD is faster, and 2% slower means that it takes 2% longer."
    " Pairs are BASE / HEAD. No cost fails a comparison. The intervals allow for the number of"
    " rows."
)
_STAGES = {"build": "could not be built", "load": "could not load", "run": "failed while it ran"}


class SpeedRow(NamedTuple):
    """A cell for each of `SPEED_COLUMNS`."""

    scenario: str
    speedup: str
    change: str
    same_model: str


class FigureRow(NamedTuple):
    """A cell for each of `FIGURE_COLUMNS`."""

    scenario: str
    tokens_per_second: str
    first_token_ms: str
    between_tokens_ms: str
    memory_gb: str


@dataclass(frozen=True, kw_only=True)
class Section:
    """One model's part of a report."""

    record: ModelRecord
    label: str
    """What the headline calls it."""
    details: list[TitledText]
    """Of each fault, change and fix."""
    layers: LayerReport | None
    difference_lines: list[str]
    """Of its grade and its options, in words of our own."""
    results: list[Result]
    rows: list[SpeedRow]
    """One for each of `results`."""
    stop: str
    skipped_scenarios: list[TitledText]
    figure_rows: list[FigureRow]
    load: LoadReport | None
    costs: list[Cost]
    cost_rows: list[CostRow]
    """One for each of `costs`."""
    check_rows: list[CheckRow]
    check_lines: list[str]
    not_checked: list[TitledText]
    setup: list[TitledText]
    shapes: list[TitledText]
    """Of the scenarios that were timed."""

    @property
    def has_checks(self) -> bool:
        return bool(self.check_rows or self.check_lines or self.not_checked)


def headline(comparison: Comparison) -> str:
    """Give the verdict, in words of the referee's own. Flags are between backticks."""
    remarks = [
        *load_remarks(comparison),
        *grade_remarks(comparison),
        *option_remarks(comparison),
        *finding_wording.remarks(comparison),
        *cost_remarks(comparison),
    ]
    return " ".join([_verdict(comparison), *divergence_remarks(comparison), *remarks])


def _verdict(comparison: Comparison) -> str:
    fault = _fault(comparison)
    if comparison.interrupted:
        found = f" By then it had found that {fault}" if fault else ""
        return f"Incomplete: {interrupt_sentence(comparison)}{found}"
    too_slow = [speed_wording.too_slow_sentence(comparison), missed_limits_sentence(comparison)]
    if failure := fault or " ".join(filter(None, too_slow)):
        return f"Failed: {failure}"
    if comparison.status == "incomplete":
        return f"Incomplete: {_what_is_incomplete(comparison)}"
    clause = finding_wording.pass_clause(comparison)
    return f"Passed: {clause}{speed_wording.pass_ending(comparison)}"


def _fault(comparison: Comparison) -> str:
    """Say what is wrong with HEAD apart from its speed, if anything is."""
    if fault := finding_wording.fault_sentence(comparison):
        return fault
    if any(check.outcome == "failed" for model in comparison.models for check in model.checks):
        return "HEAD is another model."
    accepts = comparison.accept_change
    if any(fails_its_grade(model, accepts, comparison.max_kl) for model in comparison.models):
        return "HEAD is another model."
    for trouble in _troubles(comparison):
        if trouble.side == "candidate":
            return trouble_title(trouble)
    return ""


def _what_is_incomplete(comparison: Comparison) -> str:
    if troubles := _troubles(comparison):
        return trouble_title(troubles[0])
    return next(filter(None, map(what_is_missing, comparison.models)), "a model was not timed.")


def _troubles(comparison: Comparison) -> list[Trouble]:
    troubles = [comparison.trouble, *(model.trouble for model in comparison.models)]
    return [trouble for trouble in troubles if trouble]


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
    options = f", with {', '.join(side.options)}" if side.options else ""
    return f"{given}{commit}, engine {side.engine}{options}".removeprefix(" at ")


def sections(comparison: Comparison) -> list[Section]:
    return [_section(comparison, record) for record in comparison.models]


def _section(comparison: Comparison, record: ModelRecord) -> Section:
    all_results = (*comparison.results, *comparison.overall)
    results = [result for result in all_results if result.model == record.model]
    costs = [cost for cost in comparison.costs if cost.model == record.model]
    return Section(
        record=record,
        label=model_label(record.model, comparison),
        details=_details(record, comparison),
        layers=layer_report(record.layer_search),
        difference_lines=[*filter(None, [position_line(record)]), *option_lines(record)],
        results=results,
        rows=[_speed_row(result, record, comparison) for result in results],
        stop=stop_sentences(record, comparison),
        skipped_scenarios=[
            TitledText("Skipped", f"{scenario.name} ({scenario.skipped})")
            for scenario in record.scenarios
            if scenario.skipped
        ],
        figure_rows=[
            _figure_row(result.scenario, [result.base, result.head])
            for result in results
            if result.base and result.head
        ],
        load=load_report(record, comparison),
        costs=costs,
        cost_rows=[cost_row(cost) for cost in costs],
        check_rows=finding_wording.check_rows(record, comparison),
        check_lines=text_check_wording.check_lines(record),
        not_checked=finding_wording.not_covered(record) + text_check_wording.unchecked_text(record),
        setup=_setup(record),
        shapes=[
            TitledText(f"Scenario {scenario.name}", scenario.shape)
            for scenario in record.scenarios
            if not scenario.skipped
        ],
    )


def _details(record: ModelRecord, comparison: Comparison) -> list[TitledText]:
    details = finding_wording.details(record, comparison)
    details += text_check_wording.failure_details(record)
    if record.trouble:
        details.append(TitledText(trouble_title(record.trouble), record.trouble.detail))
    return details


def _speed_row(result: Result, record: ModelRecord, comparison: Comparison) -> SpeedRow:
    speedup = ""
    if result.speedup is not None and result.ci95 is not None:
        speedup = ratio_with_interval(result.speedup, result.ci95)
    return SpeedRow(
        scenario=result.scenario,
        speedup=speedup,
        change=speed_wording.change_cell(result, comparison.max_slowdown),
        same_model=text_check_wording.same_model_cell(result, record, comparison),
    )


def _figure_row(scenario: str, sides: list[SideFigures]) -> FigureRow:
    return FigureRow(
        scenario=scenario,
        tokens_per_second=_pair([side.tokens_per_second for side in sides]),
        first_token_ms=_pair([side.first_token_seconds for side in sides], scale=1000),
        between_tokens_ms=_pair([side.between_tokens_p50_seconds for side in sides], scale=1000),
        memory_gb=_pair([side.peak_ram_gb for side in sides]),
    )


def _pair(values: Iterable[float | None], scale: float = 1) -> str:
    return " / ".join(figure(scale * value) for value in values if value is not None)


def _setup(record: ModelRecord) -> list[TitledText]:
    facts = []
    if record.base_model is not None:
        facts.append(TitledText("BASE's model", record.base_model))
    for side in SIDES:
        modules = [_module_text(imported) for imported in record.imports if imported.side == side]
        if modules:
            facts.append(TitledText(f"{COMPARED_SIDES[side]} imported", ", ".join(modules)))
    if machine := record.machine:
        where = f"{machine.processor}, {machine.cores} cores, {machine.device} ({machine.backend})"
        facts.append(TitledText("Measured on", where))
    return facts


def _module_text(imported: Imported) -> str:
    words = [imported.module, imported.version, "(its own)" if imported.own else ""]
    return " ".join(word for word in words if word)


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
