"""Draws a chart as a figure in a page, or several as an SVG file. Neither needs a script."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from markupsafe import Markup

from mlx_referee.formats.text import neutralise
from mlx_referee.publish.charts.axes import Axis
from mlx_referee.publish.charts.series import Axes, Series
from mlx_referee.storage.templates import Templates


class ChartNote(NamedTuple):
    """A line under a chart in a page. It shows what a tooltip would, since a phone has none."""

    label: str
    text: str
    link: str = ""
    """Where its text leads."""
    after: str = ""
    """What follows the link."""


@dataclass(frozen=True, kw_only=True)
class Chart:
    title: str
    summary: str
    """What a screen reader says in the chart's place."""
    x: Axis
    y: Axis
    series: Sequence[Series]
    """Each one is drawn over those before it."""
    x_title: str = ""
    notes: Sequence[ChartNote] = ()

    @property
    def axes(self) -> Axes:
        return Axes(self.x, self.y)

    @property
    def legend(self) -> list[Series]:
        return [series for series in self.series if series.name]


@dataclass(frozen=True)
class ChartRow:
    """Charts that stand side by side."""

    charts: Sequence[Chart]
    heading: str = ""


def html_figure(chart: Chart) -> Markup:
    """Draw a chart that fills any width, with full-size text.

    The page's style sheet has to include the template charts/style.css.
    """
    return Markup(_templates().render("charts/figure.html", chart=chart))


def svg_file(title: str, rows: Sequence[ChartRow]) -> str:
    columns = max(len(row.charts) for row in rows)
    return _templates().render("charts/file.svg", title=title, rows=rows, columns=columns)


@cache
def _templates() -> Templates:
    # `plain` is for what escaping leaves alone: characters that hide text or reverse it.
    return Templates({"plain": neutralise})
