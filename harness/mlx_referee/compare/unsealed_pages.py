"""Reads the pages of reports that were stored with no seal, and holds them to compare.json.

Those pages have one fixed wording, which is described here. So this never follows the templates.
"""

import re
from collections.abc import Iterator

from mlx_referee.compare.report import MARKDOWN, PAGE, PLOT
from mlx_referee.formats.comparison import OVERALL, PAST_1024, SAMPLER, Comparison, Result

_CHECK = r"(?:All tokens|Sampler|Past 1,024 tokens): (passed|failed|skipped)\.(?: Over .*\.)?"
_FACT = r"(?:(?:BASE|HEAD) imported|Measured on|Skipped \S+|Scenario \S+): .*"
_BISECTED = r"Of [\d,]+ commits, the first .*:"
_TOO_LONG = "> The tables are too long to show here. They are in compare.html."
_PLOT = r"(?s:<svg [^>]*>\n<title>The speedup and the time to the first token, .*</svg>\n)"

_WHOLES = {
    MARKDOWN: r"### referee compare(?: \(quick\))?\n\n\*\*(?:Passed|Failed|Incomplete): .*\*\*\n"
    r"((?s:.*))",
    PAGE: r"<!doctype html>\n(?:.*\n){4}<title>referee compare: \w+</title>\n<style>\n[^<]*</style>"
    r"\n<main>\n<h1 .*>(?:Passed|Failed|Incomplete): .*</h1>\n((?s:.*))</main>\n</html>\n",
}
"""Each has one group, which is the page's body."""
_BLOCKS = {
    MARKDOWN: r"(?ms)^(`{3,})text\n.*?^\1$",
    PAGE: rf'<pre tabindex="0">[^<]*</pre>|{_PLOT}',
}
_LINES = {
    MARKDOWN: (
        re.escape(_TOO_LONG),
        r"- \*\*(?:BASE|HEAD):\*\* `.*`",
        rf"- (?:{_CHECK}|{_FACT})",
        _BISECTED,
        r"#### `.*`",
        r"\|.*\|",
        r"A speedup above 1 .* number of rows\.",
    ),
    PAGE: (
        r'</?ul>|<div class="wide" tabindex="0"><table>|</table></div>',
        rf"<li>(?:<b>(?:BASE|HEAD):</b> .*|{_CHECK}|{_FACT})</li>",
        rf"<p>{_BISECTED}</p>",
        r"<h[23]>[^<]*</h[23]>",
        r"<tr.*</tr>",
        r"<p>(?:A speedup above 1 [^<]*)? Measured at \S+(?: in a quick run\.)?</p>",
    ),
}
_ROWS = {
    MARKDOWN: r"(?m)^\| `([^`\n]*)` \| (.*) \|$",
    PAGE: r"(?m)^<tr[^<>]*><td>([^<]*)</td><td>(.*)</td></tr>$",
}


def is_unsealed_page_of(name: str, text: str, comparison: Comparison) -> bool:
    """Say whether a text has no line but a report's, and has this comparison's figures."""
    if name == PLOT:
        return _plots(text, comparison)
    whole = re.fullmatch(_WHOLES[name], text)
    if whole is None:
        return False
    body = re.sub(_BLOCKS[name], "", whole[1])
    lines = list(filter(None, body.split("\n")))
    if not all(re.fullmatch("|".join(_LINES[name]), line) for line in lines):
        return False
    marks = [side.commit[:12] for side in (comparison.base, comparison.head) if side.commit]
    if name == PAGE:
        marks.append(comparison.created)
    if not all(mark in body for mark in marks):
        return False
    if _TOO_LONG in lines:
        return "\n|" not in body
    return _lists_checks(body, comparison) and _tabulates(re.findall(_ROWS[name], body), comparison)


def swept_lengths(comparison: Comparison) -> set[int]:
    return {
        scenario.sweep_tokens
        for model in comparison.models
        for scenario in model.scenarios
        if model.sessions and scenario.sweep_tokens and not scenario.skipped
    }


def _plots(text: str, comparison: Comparison) -> bool:
    labels = set(re.findall(r'text-anchor="middle">([\d,]+)</text>', text))
    lengths = {f"{tokens:,}" for tokens in swept_lengths(comparison)}
    return bool(labels) and labels == lengths and re.fullmatch(_PLOT, text) is not None


def _lists_checks(body: str, comparison: Comparison) -> bool:
    outcomes = [
        check.outcome
        for model in comparison.models
        for check in model.checks
        if check.name in (OVERALL, SAMPLER, PAST_1024)
    ]
    return re.findall(rf"(?m)^(?:- |<li>){_CHECK}", body) == outcomes


def _tabulates(printed: list[tuple[str, str]], comparison: Comparison) -> bool:
    rows = [
        row
        for model in comparison.models
        for row in (*comparison.results, *comparison.overall)
        if row.model == model.model
    ]
    return len(printed) == len(rows) and all(
        scenario == row.scenario and _states(cells, row)
        for (scenario, cells), row in zip(printed, rows, strict=True)
    )


def _states(cells: str, row: Result) -> bool:
    words = re.findall(r"too slow|faster|slower|unclear|skipped|yes|NO", cells)
    if row.speedup is None:
        return words == ["skipped", "skipped"]
    change = "too slow" if row.too_slow else row.change
    numbers = re.findall(r"[0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?", cells.replace(",", ""))
    figures = [row.speedup, *(row.ci95 or ()), *_side_figures(row)]
    return (
        words == [change, "yes" if row.same_model else "NO"]
        and len(numbers) == len(figures)
        and all(map(_is_rounded, numbers, figures))
    )


def _side_figures(row: Result) -> Iterator[float]:
    sides = [side for side in (row.base, row.head) if side]
    yield from (side.tokens_per_second for side in sides)
    yield from (1000 * side.first_token_seconds for side in sides)
    yield from (1000 * (side.between_tokens_p50_seconds or 0) for side in sides)
    yield from (side.peak_ram_gb or 0 for side in sides)


def _is_rounded(number: str, figure: float) -> bool:
    if figure >= 100 and number == f"{figure:.0f}":
        return True
    return number in (f"{figure:.3f}", f"{figure:.3g}")
