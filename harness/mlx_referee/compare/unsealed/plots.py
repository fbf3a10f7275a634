"""Recognises that release's plot.

That plot is not drawn again, so it is known by its elements and its words. Where its points lie
and what its y axes read is not checked against the comparison.
"""

import re
from typing import NamedTuple

from markupsafe import escape

from mlx_referee.compare.sweep import sweeps
from mlx_referee.formats.comparison import Comparison

_HEADING = "<h2>By the length of the prompt</h2>\n"
_END = "</svg>\n"
_ELEMENTS = "svg|title|rect|g|text|path|circle|polyline"
_ATTRIBUTES = (
    "xmlns|viewBox|role|transform|width|height|x|y|cx|cy|r|d|points|fill"
    "|stroke|stroke-width|stroke-dasharray|font-family|font-size|font-weight|text-anchor"
)
_TAG = re.compile(rf'</?(?:{_ELEMENTS})(?: (?:{_ATTRIBUTES})="[^"<>]*")*/?>')
_NUMBER = r"[0-9][0-9.e+-]*"
_Y_TICKS = 4


class SplitPage(NamedTuple):
    without_plot: str
    plot: str
    """Empty if the page has none."""


def split_page(text: str) -> SplitPage:
    """Take the plot and its heading out of a compare.html."""
    before, _, rest = text.partition(_HEADING)
    plot, end, after = rest.partition(f"{_END}\n")
    if not end:
        return SplitPage(without_plot=text, plot="")
    return SplitPage(without_plot=before + after, plot=plot + _END)


def is_plot_of(plot: str, comparison: Comparison) -> bool:
    """Say whether a plot has this comparison's words, and no markup of another kind."""
    if not (sweeps(comparison) and plot.startswith("<svg ") and plot.endswith(_END)):
        return False
    # Markup that _TAG does not know stays among the texts, where it matches nothing.
    texts = [text for text in _TAG.split(plot) if text.strip("\n")]
    patterns = _text_patterns(comparison)
    if len(texts) != len(patterns):
        return False
    return all(re.fullmatch(pattern, text) for pattern, text in zip(patterns, texts, strict=True))


def _text_patterns(comparison: Comparison) -> list[str]:
    """List what the plot says, in order. These words are that release's, so they never change."""
    patterns = ["The speedup and the time to the first token, by the length of the prompt"]
    for sweep in sweeps(comparison):
        y_axis = [_NUMBER] * _Y_TICKS
        x_axis = [*(f"{length.tokens:,}" for length in sweep.lengths), "tokens in the prompt"]
        patterns.append(re.escape(str(escape(sweep.model))))
        patterns += ["Speedup, with its interval", *y_axis, *x_axis]
        patterns += ["Seconds to the first token", *y_axis, *x_axis, "BASE", "HEAD"]
    return patterns
