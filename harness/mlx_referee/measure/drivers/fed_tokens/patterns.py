"""Names the pattern of a candidate's errors, and tabulates them. Pure."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mlx_referee.measure.accuracy import AllReplies, ReplyMask, RequestErrors, rms

POSITION_ROWS = 8
LENGTH_ROWS = 16


def describe_pattern(requests: Sequence[RequestErrors]) -> str:
    """Name the shape of the error, and what usually causes it."""
    replies = AllReplies.of(requests)
    errors = replies.candidate["top"]
    bad = _standing_out(replies, "top")
    decoded = replies.steps >= 0
    if not bad.any() and _standing_out(replies, "tail").any():
        return "Shape: only the rare tokens are off. Compute every row of the output head exactly."
    if bad.any() and not bad[decoded].any():
        return "Shape: only prefill chunks are off. Each call must return its own true logits."
    if _grows(replies):
        return "Shape: it grows with the position. Look at RoPE, and at what adds up in the cache."
    if (start := _jump(replies.positions, bad)) is not None:
        return (
            f"Shape: a jump at position {start:,}, whatever the prompt's length. Look at the"
            " cache's size and growth, the attention window, and any table of positions."
        )
    if (start := _jump(replies.steps[decoded], bad[decoded])) is not None:
        return f"Shape: a jump at decode step {start:,}. Look at how the cache takes a new token."
    if lengths := _only_failing_lengths(replies, bad):
        listed = ", ".join(f"{length:,}" for length in lengths[:LENGTH_ROWS])
        return (
            f"Shape: only after prompts of some lengths ({listed})."
            " Look at chunking: a short last chunk, its padding, and its mask."
        )
    if 0 < bad.mean() < 0.1 and errors.max() > 10 * np.median(errors):
        return (
            "Shape: a few replies are off, and the rest are sound. Look at what is special there."
        )
    if np.median(replies.candidate["tail"]) > 1:
        return (
            "Shape: far off everywhere. Look at the weights' layout, and at the model's formulas."
        )
    return (
        "Shape: steady noise at every position and length. Look at precision: a narrower type,"
        " quantisation, or an approximation."
    )


def error_table(requests: Sequence[RequestErrors]) -> list[str]:
    """Tabulate the mean error by position and by the prompt's length, beside the baseline's."""
    replies = AllReplies.of(requests)
    usual = replies.baseline_error("top")

    def row(label: str, chosen: ReplyMask) -> str:
        baseline = replies.baseline["top"][chosen & replies.has_reference]
        beside = f"{rms(baseline):.2g}" if len(baseline) else f"~{usual:.2g}"
        return f"{label:>16}  {rms(replies.candidate['top'][chosen]):10.2g}  {beside:>10}"

    lines = [f"{'Position':>16}  {'Your error':>10}  {'Baseline':>10}"]
    last = int(replies.positions.max())
    width = math.ceil(last / POSITION_ROWS)
    for low in range(1, last + 1, width):
        chosen = (low <= replies.positions) & (replies.positions < low + width)
        if chosen.any():
            lines.append(row(f"{low:,} to {replies.positions[chosen].max():,}", chosen))
    lines.append(f"{'Prompt length':>16}")
    lengths = _prompt_lengths(replies)
    for length in np.unique(lengths)[:LENGTH_ROWS]:
        lines.append(row(f"{length:,}", lengths == length))
    if any("~" in line for line in lines):
        lines.append("~ No golden has these replies, so yours are compared with the baseline's.")
    return lines


def _prompt_lengths(replies: AllReplies) -> NDArray[np.intp]:
    return replies.positions - replies.steps


def _standing_out(replies: AllReplies, column: str) -> ReplyMask:
    """Flag the errors that are well over the baseline's, and not small beside the worst."""
    errors = replies.candidate[column]
    bar = max(4 * replies.baseline_error(column), 1e-3, np.quantile(errors, 0.99) / 30)
    flags: ReplyMask = errors > bar
    return flags


def _grows(replies: AllReplies) -> bool:
    """Say whether the error is there early on, and rises with each third of the replies."""
    thirds = np.array_split(replies.candidate["top"][np.argsort(replies.positions)], 3)
    early, middle, late = (np.median(third) for third in thirds)
    least = max(1.5 * replies.baseline_error("top"), 1e-4)
    return bool(least < early < middle < late and late > 2.5 * early)


def _jump(places: NDArray[np.intp], bad: ReplyMask) -> int | None:
    """Return the place before which no reply is bad, if most are from there on."""
    if not bad.any():
        return None
    start = places[bad].min()
    if (places < start).sum() >= 3 and bad[places >= start].mean() > 0.7:
        return int(start)
    return None


def _only_failing_lengths(replies: AllReplies, bad: ReplyMask) -> list[int]:
    """List the prompt lengths with bad replies, if others have none and one has mostly those."""
    lengths = _prompt_lengths(replies)
    decoded = replies.steps >= 0
    shares = {int(n): bad[decoded & (lengths == n)].mean() for n in np.unique(lengths)}
    failing = [length for length, share in shares.items() if share > 0]
    if len(failing) < len(shares) and max(shares.values()) > 0.7:
        return failing
    return []
