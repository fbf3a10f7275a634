"""A comparison, as the terminal shows it."""

import math
import textwrap
from collections.abc import Iterable, Sequence

from mlx_referee.cli.terminal import STYLES, Terminal
from mlx_referee.compare import wording
from mlx_referee.compare.finding_wording import TitledText
from mlx_referee.compare.load.wording import LoadReport
from mlx_referee.compare.quality.wording import quality_table
from mlx_referee.compare.speed_wording import limit_sentence
from mlx_referee.formats.comparison import Comparison

_TABLE_WIDTH = 80
_NAME_WIDTH = 14
_BORDER_WIDTH = len("| ")
_PADDING_WIDTH = len(" ")


def show_comparison(terminal: Terminal, comparison: Comparison) -> None:
    """Lead with the verdict, and end with it too if it has scrolled out of sight by then."""
    terminal.end_stage()
    with terminal.out.capture() as captured:
        _show_report(terminal, comparison)
    report = captured.get()
    terminal.show_captured(report)
    if _screen_lines(report, terminal.out.width) >= terminal.out.height:
        terminal.say("")
        _show_verdict(terminal, comparison)


def _screen_lines(text: str, width: int) -> int:
    """Count two more, for the line that names the report's folder and for the shell's prompt."""
    from rich.text import Text

    lengths = [Text.from_ansi(line).cell_len for line in text.splitlines()]
    return 2 + sum(max(math.ceil(length / max(width, 1)), 1) for length in lengths)


def _show_report(terminal: Terminal, comparison: Comparison) -> None:
    _show_verdict(terminal, comparison)
    if limit := limit_sentence(comparison):
        terminal.say(limit)
    _show_facts(terminal, wording.side_facts(comparison))
    if trouble := comparison.trouble:
        terminal.say_quoting(wording.trouble_title(trouble), trouble.detail)
    if quality := quality_table(comparison):
        _show_heading(terminal, "Quality")
        # An interval gets a line of its own, so that no figure has to be cut.
        rows = [[cell.replace(" (", "\n(") for cell in row.cells] for row in quality.rows]
        for row in rows:  # the terminal would cut a long name's end, where conversions differ
            row[0] = textwrap.fill(row[0], _NAME_WIDTH)
        terminal.grid([column.replace(" ", "\n") for column in quality.columns], rows)
        terminal.say(quality.legend, "dim")
    for section in wording.sections(comparison):
        _show_differences(terminal, section)
        _show_measurements(terminal, section)
    if comparison.results:
        terminal.say("")
        terminal.say(wording.LEGEND, "dim")
    if comparison.command:
        terminal.say(f"To repeat the comparison: {comparison.command}")


def _show_verdict(terminal: Terminal, comparison: Comparison) -> None:
    terminal.say(wording.headline(comparison), STYLES[comparison.status])
    if comparison.bisection:
        title, text = wording.bisection_text(comparison.bisection)
        terminal.say_quoting(title, text)


def _show_differences(terminal: Terminal, section: wording.Section) -> None:
    terminal.say("")
    terminal.say(f"{section.label}: {section.record.model}", "bold underline")
    if section.details:
        _show_heading(terminal, "Findings")
        for title, text in section.details:
            terminal.say_quoting(title, text)
    if layers := section.layers:
        _show_heading(terminal, layers.heading)
        terminal.say(layers.summary)
        _show_facts(terminal, layers.facts)
        _show_table(terminal, layers.columns, layers.rows)
        if layers.rows:
            terminal.say(layers.legend, "dim")
    if section.difference_lines:
        _show_heading(terminal, wording.DIFFERENCE_HEADING)
        for line in section.difference_lines:
            terminal.say(line)


def _show_measurements(terminal: Terminal, section: wording.Section) -> None:
    if section.rows:
        _show_heading(terminal, "Speed")
        _show_table(terminal, wording.SPEED_COLUMNS, section.rows)
        if section.stop:
            terminal.say(section.stop)
        _show_facts(terminal, section.skipped_scenarios)
        _show_table(terminal, wording.FIGURE_COLUMNS, section.figure_rows)
        _show_facts(terminal, section.shapes)
    if section.load:
        _show_load(terminal, section.load, stop="" if section.rows else section.stop)
    if section.cost_rows:
        _show_heading(terminal, "Costs")
        _show_table(terminal, wording.COST_COLUMNS, section.cost_rows)
    if section.has_checks:
        _show_heading(terminal, "Checks")
        rows = [(row.check, row.verdict, row.ran_on) for row in section.check_rows]
        _show_table(terminal, wording.CHECK_COLUMNS[:3], rows)
        for line in section.check_lines:
            terminal.say(line)
        _show_facts(terminal, section.not_checked)
    if section.setup:
        _show_heading(terminal, "Setup")
        _show_facts(terminal, section.setup)


def _show_load(terminal: Terminal, load: LoadReport, stop: str) -> None:
    _show_heading(terminal, load.heading)
    if load.skipped:
        terminal.say(f"Skipped: {load.skipped}")
    _show_table(terminal, load.rate_columns, load.rate_rows)
    _show_table(terminal, load.latency_columns, load.latency_rows)
    for line in filter(None, [*load.lines, stop]):
        terminal.say(line)


def _show_heading(terminal: Terminal, heading: str) -> None:
    terminal.say("")
    terminal.say(heading, "bold")


def _show_facts(terminal: Terminal, facts: Iterable[TitledText]) -> None:
    for name, text in facts:
        terminal.say(f"{name}: {text}")


def _show_table(terminal: Terminal, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    if not rows:
        return
    widths = _column_widths([header, *rows])
    terminal.grid(_wrapped(header, widths), [_wrapped(row, widths) for row in rows])


def _column_widths(rows: Sequence[Sequence[str]]) -> list[int]:
    """Narrow the widest columns until the table fits, however wide the terminal is."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    frame = len(widths) * (_BORDER_WIDTH + _PADDING_WIDTH) + len("|")
    while frame + sum(widths) > _TABLE_WIDTH:
        widths[widths.index(max(widths))] -= 1
    return widths


def _wrapped(row: Sequence[str], widths: Sequence[int]) -> list[str]:
    return [textwrap.fill(cell, width) for cell, width in zip(row, widths, strict=True)]
