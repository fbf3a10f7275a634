"""What the timing proved and what it ruled out, for the headline and for each row. Pure.

"2% slower" means that HEAD takes 2% longer, as `--max-slowdown` does. "2% faster" is a speedup of
1.02.
"""

from dataclasses import dataclass

from mlx_referee.compare.advice import Advice, advice_for
from mlx_referee.compare.conclusion import slowest_allowed
from mlx_referee.compare.rounding import (
    exact_percent,
    is_too_wide,
    percent,
    percent_down,
    percent_up,
)
from mlx_referee.compare.row_names import row_place
from mlx_referee.compare.stopping import LEAST_SESSIONS
from mlx_referee.formats.comparison import OVERALL, Comparison, Result
from mlx_referee.formats.types import MAX_AMOUNT

TOO_FEW_SESSIONS = "too few sessions to tell"


@dataclass(frozen=True, kw_only=True)
class _TimedRow:
    result: Result
    speedup: float
    low: float
    high: float
    limit: float

    @property
    def is_too_wide(self) -> bool:
        return is_too_wide((self.low, self.high))

    @property
    def allows_more_than_the_limit(self) -> bool:
        return self.low < slowest_allowed(self.limit)

    @property
    def is_the_same_speed(self) -> bool:
        """Only a row that is within the limit both ways is called that."""
        return self.result.change == "unclear" and self.largest_change <= self.limit

    @property
    def least_slowdown(self) -> float:
        return _slowdown(self.high)

    @property
    def largest_slowdown(self) -> float:
        return _slowdown(self.low)

    @property
    def largest_change(self) -> float:
        return max(self.largest_slowdown, self.high - 1)


def _slowdown(speedup: float) -> float:
    return 1 / max(speedup, 1 / MAX_AMOUNT) - 1


def _timed_row(result: Result, limit: float) -> _TimedRow | None:
    if result.speedup is None or result.ci95 is None:
        return None
    low, high = result.ci95
    return _TimedRow(result=result, speedup=result.speedup, low=low, high=high, limit=limit)


def _timed_rows(comparison: Comparison) -> list[_TimedRow]:
    results = (*comparison.results, *comparison.overall)
    return [row for each in results if (row := _timed_row(each, comparison.max_slowdown))]


def change_cell(result: Result, limit: float) -> str:
    row = _timed_row(result, limit)
    if row is None:
        return "skipped"
    if result.too_slow:
        return f"too slow, by {_at_least(row.least_slowdown, limit)} or more"
    if result.change != "unclear":
        return _proven_change(row)
    if row.is_too_wide:
        return TOO_FEW_SESSIONS
    if row.is_the_same_speed:
        return f"same, within {_at_most(row.largest_change, limit)}"
    bound = _at_most(row.largest_slowdown, limit)
    return f"may be {bound} slower" if row.allows_more_than_the_limit else f"at most {bound} slower"


def _proven_change(row: _TimedRow) -> str:
    if row.result.change == "faster":
        least = percent_down(row.low - 1)
        most = percent_up(row.high - 1)
    else:
        least = percent_down(row.least_slowdown)
        most = _at_most(row.largest_slowdown, row.limit)
    amount = f"at least {least}" if row.is_too_wide else f"{least} to {most}"
    return f"{amount} {row.result.change}"


def _at_most(share: float, limit: float) -> str:
    """Round up, but not across the limit, which would seem to contradict the verdict."""
    crosses = share <= limit and percent_up(share) == percent_up(limit) != percent_down(limit)
    return exact_percent(limit) if crosses else percent_up(share)


def _at_least(share: float, limit: float) -> str:
    crosses = percent_down(share) == percent_down(limit) != percent_up(limit)
    return exact_percent(limit) if crosses else percent_down(share)


def too_slow_sentence(comparison: Comparison) -> str:
    """Speak of the row with the largest proven slowdown, if any is over the limit."""
    too_slow = [row for row in _timed_rows(comparison) if row.result.too_slow]
    if not too_slow:
        return ""
    worst = min(too_slow, key=lambda row: row.high)
    return (
        f"HEAD is slower. It takes {percent(_slowdown(worst.speedup))} longer"
        f" {row_place(worst.result, comparison)} (at least"
        f" {_at_least(worst.least_slowdown, worst.limit)}), and the limit is"
        f" {exact_percent(worst.limit)}."
    )


def pass_ending(comparison: Comparison) -> str:
    """End the sentence that says "HEAD is the same model", and go on with its speed."""
    rows = _timed_rows(comparison)
    if not rows:
        return "." if comparison.loads else ". Nothing was timed."
    if not comparison.limits_speed:
        changes = _change_sentences(rows, comparison)
        return " ".join([".", *(changes or ["No change in its speed was proven."])])
    limit = comparison.max_slowdown
    if open_rows := [row for row in rows if _is_open(row)]:
        return _open_ending(open_rows, rows, comparison)
    if all(row.is_the_same_speed for row in rows):
        bound = _at_most(max(row.largest_change for row in rows), limit)
        return f". It runs at the same speed, within {bound}."
    sentences = _change_sentences(rows, comparison)
    largest = max(row.largest_slowdown for row in rows)
    if largest > 0:
        sentences.append(f"A slowdown of over {_at_most(largest, limit)} was ruled out.")
    return " ".join([".", *(sentences or ["A slowdown was ruled out."])])


def _is_open(row: _TimedRow) -> bool:
    tells_nothing = row.is_too_wide and row.result.change != "faster"
    return tells_nothing or row.allows_more_than_the_limit


def _open_ending(open_rows: list[_TimedRow], rows: list[_TimedRow], comparison: Comparison) -> str:
    worst = min(open_rows, key=lambda row: (not row.is_too_wide, row.low))
    place = row_place(worst.result, comparison)
    others = sum(row.allows_more_than_the_limit for row in open_rows if row is not worst)
    if worst.is_too_wide:
        if all(row.is_too_wide for row in open_rows) and len(open_rows) == len(rows):
            return f", but there were {TOO_FEW_SESSIONS} its speed; {_remedy(worst, comparison)}."
        doubt = f"there were {TOO_FEW_SESSIONS} its speed {place}"
    elif worst.result.change == "slower":
        doubt = f"it is {_proven_change(worst)} {place}, which may be over the limit"
    else:
        doubt = (
            f"a slowdown of up to {percent_up(worst.largest_slowdown)} {place} was not ruled out"
        )
    sentences = [f", but {doubt}; {_remedy(worst, comparison)}."]
    if others:
        sentences.append(f"A slowdown over the limit is also possible in {_more_rows(others)}.")
    sentences += _change_sentences([row for row in rows if row is not worst], comparison)
    return " ".join(sentences)


def _remedy(row: _TimedRow, comparison: Comparison) -> str:
    model = next(each for each in comparison.models if each.model == row.result.model)
    if not row.limit and not row.is_too_wide:
        return "with a limit of 0, only a change in speed could settle it"
    advice = None if row.is_too_wide else advice_for(row.result, comparison)
    if advice and advice.settles:
        return f"`{_flags(advice)}` would settle it"
    if comparison.quick or len(model.sessions) < LEAST_SESSIONS:  # its noise is hardly known
        return "a run with no `--quick` or `--sessions` would say more"
    if advice:
        narrowed = f"about {percent_up(advice.half_width)} either way"
        return f"`{_flags(advice)}` would narrow that row to {narrowed}, but may not settle it"
    return "settling it would take a far longer run, or a quieter machine"


def _flags(advice: Advice) -> str:
    flags = []
    if advice.sessions is not None:
        flags.append(f"--sessions {advice.sessions}")
    if advice.minutes is not None:
        flags.append(f"--time {advice.minutes}")
    if advice.precision is not None:
        flags.append(f"--precision {100 * advice.precision:.2g}")
    return " ".join(flags)


def _change_sentences(rows: list[_TimedRow], comparison: Comparison) -> list[str]:
    """Name the worst of the slower rows. Of the faster, name a whole model's before the best."""
    sentences = []
    if slower := [row for row in rows if row.result.change == "slower"]:
        named = min(slower, key=lambda row: row.low)
        sentences.append(_change_sentence(named, len(slower) - 1, comparison))
    if faster := [row for row in rows if row.result.change == "faster"]:
        named = max(faster, key=lambda row: (row.result.scenario == OVERALL, row.low))
        sentences.append(_change_sentence(named, len(faster) - 1, comparison))
    return sentences


def _change_sentence(row: _TimedRow, others: int, comparison: Comparison) -> str:
    rest = f", and {row.result.change} in {_more_rows(others)}" if others else ""
    return f"It is {_proven_change(row)} {row_place(row.result, comparison)}{rest}."


def _more_rows(count: int) -> str:
    return "one more row" if count == 1 else f"{count} more rows"


def limit_sentence(comparison: Comparison) -> str:
    """It is empty if there is no table for the limit to apply to."""
    if not comparison.results:
        return ""
    if not comparison.limits_speed:
        return "The sides differ by more than code, so a slowdown fails only with --max-slowdown."
    limit = exact_percent(comparison.max_slowdown)
    longer = f"over {limit} longer" if comparison.max_slowdown else "any longer"
    rows = "any row but those under load" if comparison.loads else "any row"
    return f"The limit is {limit}: HEAD fails if it is proven to take {longer} in {rows}."
