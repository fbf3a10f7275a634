"""Writes a comparison as JSON, Markdown and one HTML page, with a plot of any sweep."""

import math
from collections.abc import Sequence

from mlx_referee.compare import wording
from mlx_referee.compare.seals import sealed
from mlx_referee.formats.comparison import FILE_NAME, Comparison
from mlx_referee.formats.documents import encode_checked
from mlx_referee.formats.text import neutralise
from mlx_referee.publish.markdown import fenced
from mlx_referee.storage.templates import render

MARKDOWN, PAGE, PLOT = "compare.md", "compare.html", "sweep.svg"
PAGES = (MARKDOWN, PAGE, PLOT)
MAX_MARKDOWN = 60_000
"""A comment on GitHub holds 65,536 characters."""
_WIDTH, _HEIGHT, _PANEL = 290, 180, 270


def report_files(comparison: Comparison) -> dict[str, bytes]:
    """Return each file by its name. compare.json comes last, so that it never stands alone."""
    pages = {
        name: sealed(text, comparison).encode() for name, text in page_texts(comparison).items()
    }
    return {**pages, FILE_NAME: encode_checked(comparison)}


def page_texts(comparison: Comparison) -> dict[str, str]:
    """Return each page that a comparison has, with no seal."""
    texts = {MARKDOWN: markdown(comparison), PAGE: page(comparison), PLOT: sweep_plot(comparison)}
    return {name: text for name, text in texts.items() if text}


def markdown(comparison: Comparison, notices: Sequence[str] = ()) -> str:
    """Text that a stranger could have chosen appears only as code that it cannot close."""
    filters = {"fenced": fenced, "code": _code}
    values = {"comparison": comparison, "wording": wording, "notices": notices}
    text = render("compare/report.md", filters, sections=wording.sections(comparison), **values)
    if len(text) <= MAX_MARKDOWN:
        return text
    values["notices"] = [*notices, f"The tables are too long to show here. They are in {PAGE}."]
    return render("compare/report.md", filters, sections=[], **values)


def _code(text: str) -> str:
    return "`{}`".format(" ".join(neutralise(text).replace("`", "'").split()) or " ")


def page(comparison: Comparison) -> str:
    values = {"comparison": comparison, "wording": wording, "plot": sweep_plot(comparison)}
    return render("compare/report.html", {}, sections=wording.sections(comparison), **values)


def sweep_plot(comparison: Comparison) -> str:
    """Draw the speedup and the time to the first token against the prompt's length."""
    panels = [panel for section in wording.sections(comparison) if (panel := _panel(section))]
    if not panels:
        return ""
    sizes = {"width": _WIDTH, "height": _HEIGHT, "panel_height": _PANEL}
    return render("compare/sweep.svg", {"px": "{:.1f}".format}, panels=panels, **sizes)


def _panel(section: wording.Section) -> dict[str, object] | None:
    lengths = {each.name: each.sweep_tokens for each in section.record.scenarios}
    points = [
        (
            tokens,
            row.speedup,
            row.ci95,
            (row.base.first_token_seconds, row.head.first_token_seconds),
        )
        for row in section.results
        if (tokens := lengths.get(row.scenario)) and row.speedup and row.ci95
        if row.base and row.head
    ]
    if not points:
        return None
    across = _Axis([point[0] for point in points], _WIDTH)
    # An interval of a few sessions can be far wider than anything that is worth plotting.
    ends = [min(max(end, ratio / 2), ratio * 2) for _, ratio, ci95, _ in points for end in ci95]
    ratios = _Axis([0.99, 1.01, *ends], _HEIGHT)
    times = _Axis([seconds for point in points for seconds in point[3]], _HEIGHT)
    return {
        "model": section.record.model,
        "equal": ratios.up(1),
        "ratio_ticks": [(ratios.up(tick), f"{tick:.3f}") for tick in ratios.ticks()],
        "time_ticks": [(times.up(tick), f"{tick:.3g}") for tick in times.ticks()],
        "points": [
            {
                "tokens": f"{tokens:,}",
                "x": across.along(tokens),
                "speedup": ratios.up(ratio),
                "ends": [ratios.up(end) for end in ci95],
                "times": [times.up(each) for each in seconds],
            }
            for tokens, ratio, ci95, seconds in points
        ],
    }


class _Axis:
    """A logarithmic scale that spans these values."""

    def __init__(self, values: Sequence[float], pixels: int) -> None:
        self._low, self._high = max(min(values), 1e-9) / 1.001, max(*values, 1e-9) * 1.001
        self._pixels = pixels

    def along(self, value: float) -> float:
        value = min(max(value, self._low), self._high)
        return self._pixels * math.log(value / self._low, self._high / self._low)

    def up(self, value: float) -> float:
        return self._pixels - self.along(value)

    def ticks(self) -> list[float]:
        return [self._low * (self._high / self._low) ** (step / 3) for step in range(4)]
