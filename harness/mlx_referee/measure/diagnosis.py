"""Explains a failed check on public requests: where, how large, and what shape the error has."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mlx_referee.errors import Code, RunError
from mlx_referee.measure.comparison import Compared, Errors, rms
from mlx_referee.measure.engine import Bench
from mlx_referee.measure.fidelity import Fault, joined
from mlx_referee.measure.tokenizer import open_tokenizer

CONTEXT_TOKENS = 12
POSITION_ROWS, LENGTH_ROWS = 8, 16
Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class _Replies:
    """Every reply of every request, in order."""

    candidate: Errors
    baseline: Errors
    in_golden: Flags
    positions: NDArray[np.intp]
    steps: NDArray[np.intp]

    @classmethod
    def of(cls, requests: Sequence[Compared]) -> "_Replies":
        positions = np.concatenate([each.positions for each in requests])
        return cls(*joined(requests), positions, np.concatenate([each.steps for each in requests]))

    @property
    def lengths(self) -> NDArray[np.intp]:
        return self.positions - self.steps

    def stand_out(self, kind: str) -> Flags:
        """Flag the errors that are well over the baseline's, and not small beside the worst."""
        errors, usual = self.candidate[kind], rms(self.baseline[kind][self.in_golden])
        flags: Flags = errors > max(4 * usual, 1e-3, np.quantile(errors, 0.99) / 30)
        return flags


def diagnose(bench: Bench, requests: Sequence[Compared], fault: Fault) -> RunError:
    if fault.code is Code.BASELINE_FAILED:
        return RunError(fault.code, fault.reason)
    place = [] if fault.reply is None else _place(bench, requests, fault)
    lines = [*place, fault.reason, "", shape_of(requests), "", *error_table(requests)]
    return RunError(fault.code, "\n".join(lines))


def shape_of(requests: Sequence[Compared]) -> str:
    """Name the pattern of the error, and what usually causes it."""
    replies = _Replies.of(requests)
    bad, decoded = replies.stand_out("top"), replies.steps >= 0
    if not bad.any() and replies.stand_out("tail").any():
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
    shares = {n: bad[decoded & (replies.lengths == n)].mean() for n in np.unique(replies.lengths)}
    failing = [f"{length:,}" for length, share in shares.items() if share > 0]
    if (start := _jump(replies.steps[decoded], bad[decoded])) is not None:
        return f"Shape: a jump at decode step {start:,}. Look at how the cache takes a new token."
    if failing and len(failing) < len(shares) and max(shares.values()) > 0.7:
        return (
            f"Shape: only after prompts of some lengths ({', '.join(failing[:LENGTH_ROWS])})."
            " Look at chunking: a short last chunk, its padding, and its mask."
        )
    if 0 < bad.mean() < 0.1 and replies.candidate["top"].max() > 10 * np.median(
        replies.candidate["top"]
    ):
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


def _grows(replies: _Replies) -> bool:
    """Say whether the error is there early on, and rises with each third of the replies."""
    thirds = np.array_split(replies.candidate["top"][np.argsort(replies.positions)], 3)
    early, middle, late = (np.median(third) for third in thirds)
    usual = rms(replies.baseline["top"][replies.in_golden])
    return bool(max(1.5 * usual, 1e-4) < early < middle < late and late > 2.5 * early)


def _jump(places: NDArray[np.intp], bad: Flags) -> int | None:
    """Return the place before which no reply is bad, if most are from there on."""
    start = places[bad].min() if bad.any() else places.min()
    return int(start) if (places < start).sum() >= 3 and bad[places >= start].mean() > 0.7 else None


def error_table(requests: Sequence[Compared]) -> list[str]:
    """Tabulate the mean error by position and by the prompt's length, beside the baseline's."""
    replies = _Replies.of(requests)
    usual = rms(replies.baseline["top"][replies.in_golden])

    def row(label: str, chosen: Flags) -> str:
        own = replies.baseline["top"][chosen & replies.in_golden]
        beside = f"{rms(own):.2g}" if len(own) else f"~{usual:.2g}"
        return f"{label:>16}  {rms(replies.candidate['top'][chosen]):10.2g}  {beside:>10}"

    lines = [f"{'Position':>16}  {'Your error':>10}  {'Baseline':>10}"]
    width = -(-replies.positions.max() // POSITION_ROWS)
    for low in range(1, replies.positions.max() + 1, width):
        if (chosen := (low <= replies.positions) & (replies.positions < low + width)).any():
            lines.append(row(f"{low:,} to {replies.positions[chosen].max():,}", chosen))
    lines.append(f"{'Prompt length':>16}")
    for length in np.unique(replies.lengths)[:LENGTH_ROWS]:
        lines.append(row(f"{length:,}", replies.lengths == length))
    note = "~ No golden has these replies, so yours are compared with the baseline's."
    return [*lines, note] if any("~" in line for line in lines) else lines


def _place(bench: Bench, requests: Sequence[Compared], fault: Fault) -> list[str]:
    found = [(each, index) for each in requests for index in range(len(each.positions))]
    each, index = found[fault.reply or 0]
    request, error, step = each.request, each.candidate[index], each.steps[index]
    held = [*request.prompt_tokens, *request.fed_tokens][: each.positions[index]]
    tokens = int(error["expected"]), int(error["chosen"])
    with open_tokenizer(bench) as tokenizer:
        before, expected, chosen = tokenizer.decode(
            [held[-CONTEXT_TOKENS:], tokens[:1], tokens[1:]]
        )
    where = f"step {step} of {len(request.fed_tokens) + 1}" if step >= 0 else "a prefill chunk"
    lines = [f"Case {request.name}, {where}, after {before!r} (position {len(held):,})"]
    if tokens[0] == tokens[1]:
        return [*lines, f"  the token is right: {expected!r} (token {tokens[0]})"]
    return [
        *lines,
        f"  expected {expected!r} (token {tokens[0]})",
        f"  actual   {chosen!r} (token {tokens[1]})",
        f"  logit gap: the reference prefers its token by at least {error['gap']:.4f}",
    ]
