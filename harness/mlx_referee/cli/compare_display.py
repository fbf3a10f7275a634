"""A comparison, as the terminal shows it."""

from collections.abc import Sequence

from mlx_referee.cli.terminal import STYLES, Terminal
from mlx_referee.compare import wording
from mlx_referee.formats.comparison import Comparison

_TABLES = ((0, 1, 2, 7), (0, 3, 4, 5, 6))
"""Which of `wording.COLUMNS` each table has. Two tables each fit in 80 columns."""


def show_comparison(terminal: Terminal, comparison: Comparison) -> None:
    terminal.end_stage()
    for name, text in wording.side_facts(comparison):
        terminal.say(f"{name}: {text}")
    for section in wording.sections(comparison):
        _show_section(terminal, section)
    if comparison.results:
        terminal.say(wording.LEGEND, "dim")
    if trouble := comparison.trouble:
        terminal.say_quoting(wording.trouble_title(trouble), trouble.detail)
    terminal.say(wording.headline(comparison), STYLES[comparison.status])
    if comparison.bisection:
        title, text = wording.bisection_text(comparison.bisection)
        terminal.say_quoting(title, text)


def _show_section(terminal: Terminal, section: wording.Section) -> None:
    terminal.say(f"Model: {section.record.model}", "bold")
    if section.check_rows:
        terminal.grid(wording.CHECK_COLUMNS[:3], [row[:3] for row in section.check_rows])
    if section.rows:
        _show_tables(terminal, wording.COLUMNS, section.rows)
    for line in section.checks:
        terminal.say(line)
    for name, text in section.facts:
        terminal.say(f"{name}: {text}")
    for title, text in section.details:
        terminal.say_quoting(title, text)


def _show_tables(terminal: Terminal, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for columns in _TABLES:
        shown = []
        for row in rows:
            scenario, *figures = (row[column] for column in columns)
            if any(figures):
                shown.append([scenario, *figures])
        terminal.grid([header[column] for column in columns], shown)
