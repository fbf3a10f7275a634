"""Writes a comparison as JSON, Markdown and one HTML page, with plots of any sweep or grade."""

import json
from collections.abc import Sequence

from mlx_referee.compare import sweep, wording
from mlx_referee.compare.load.charts import load_charts
from mlx_referee.compare.quality import charts as quality_charts
from mlx_referee.compare.quality.wording import quality_table
from mlx_referee.compare.seals import sealed
from mlx_referee.compare.speed_wording import limit_sentence
from mlx_referee.formats.comparison import FILE_NAME, Comparison
from mlx_referee.formats.documents import encode_checked, to_document
from mlx_referee.formats.text import neutralise
from mlx_referee.publish.charts.drawing import html_figure, svg_file
from mlx_referee.publish.markdown import fenced
from mlx_referee.storage.templates import render

MARKDOWN = "compare.md"
PAGE = "compare.html"
PLOT = "sweep.svg"
QUALITY_PLOT = "quality.svg"
PAGES = (MARKDOWN, PAGE, PLOT, QUALITY_PLOT)
MAX_MARKDOWN = 60_000
"""A comment on GitHub holds 65,536 characters."""


def report_files(comparison: Comparison) -> dict[str, bytes]:
    """Return each file by its name. compare.json comes last, so that it never stands alone."""
    content = encode_checked(comparison)
    # A reader makes 0.0 of a 0, and the two have different digests.
    as_read = to_document(Comparison, json.loads(content), FILE_NAME)
    files = {}
    for name, text in page_texts(as_read).items():
        files[name] = sealed(text, as_read).encode()
    files[FILE_NAME] = content
    return files


def page_texts(comparison: Comparison) -> dict[str, str]:
    """Return each page that a comparison has, with no seal."""
    texts = {MARKDOWN: markdown(comparison), PAGE: page(comparison)}
    if plot := sweep_plot(comparison):
        texts[PLOT] = plot
    if rows := quality_charts.quality_charts(comparison):
        texts[QUALITY_PLOT] = svg_file(quality_charts.TITLE, rows)
    return texts


def markdown(comparison: Comparison, notices: Sequence[str] = ()) -> str:
    """Text that a stranger could have chosen appears only as code that it cannot close."""
    text = _render_markdown(comparison, notices, sections=wording.sections(comparison))
    if len(text) <= MAX_MARKDOWN:
        return text
    too_long = f"The tables are too long to show here. They are in {PAGE}."
    return _render_markdown(comparison, [*notices, too_long], sections=[])


def _render_markdown(
    comparison: Comparison, notices: Sequence[str], sections: Sequence[wording.Section]
) -> str:
    return render(
        "compare/report.md",
        {"fenced": fenced, "code": inline_code},
        comparison=comparison,
        wording=wording,
        limit=limit_sentence(comparison),
        notices=notices,
        quality=quality_table(comparison),
        sections=sections,
    )


def inline_code(text: str) -> str:
    words = neutralise(text).replace("`", "'").split()
    one_line = " ".join(words) or " "
    return f"`{one_line}`"


def page(comparison: Comparison) -> str:
    return render(
        "compare/report.html",
        {"html_figure": html_figure},
        comparison=comparison,
        wording=wording,
        limit=limit_sentence(comparison),
        sections=wording.sections(comparison),
        quality=quality_table(comparison),
        quality_charts=quality_charts.quality_charts(comparison),
        load_charts=load_charts,
        chart_rows=sweep.sweep_charts(comparison),
    )


def sweep_plot(comparison: Comparison) -> str:
    """Return the text of sweep.svg, which is empty if the comparison has no sweep."""
    rows = sweep.sweep_charts(comparison)
    return svg_file(sweep.TITLE, rows) if rows else ""
