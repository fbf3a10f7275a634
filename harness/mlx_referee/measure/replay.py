"""Replays what both sides wrote on the float32 reference, off the clock, and judges it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlx_referee.errors import Code, RunError
from mlx_referee.formats.types import SIDES, Side
from mlx_referee.measure.comparison import ERRORS, Compared, Errors, TopErrors
from mlx_referee.measure.engine import Bench, Engine
from mlx_referee.measure.fidelity import Budget, Fault, Verdict, joined
from mlx_referee.measure.gaps import GapLimits, gap_limits
from mlx_referee.measure.generation import Texts, Written, give_noise
from mlx_referee.measure.runtime import (
    LOAD_WORK,
    PREFILL_TOKEN_WORK,
    LoadedRuntime,
    Script,
    for_the_reference,
    load_runtime,
)
from mlx_referee.measure.tokenizer import open_tokenizer
from mlx_referee.sampling import ReplayRow

PART_ROOM = 1.2
"""The budget for one scenario, or for the later turns, over that for the whole."""
SHOWN_TOKENS = 24
STRAY = 10
"""How far a logit that a reply leaves out may have moved, over the second largest listed move.

A flipped expert moves every logit. So one that has moved alone says nothing about the others.
"""
_ROWS: Any = list[ReplayRow]


@dataclass(frozen=True)
class Replayed:
    """One request of one side, with its errors and the reference's margin at each token."""

    written: Written
    errors: Errors
    margins: NDArray[np.float64]


Pair = dict[Side, Replayed]


def replay(bench: Bench, trusted: Engine, sessions: Sequence[Texts]) -> list[Pair]:
    """Feed each side's own tokens to the reference. A text that both wrote is replayed once."""
    work = sum(_work(each) for texts in sessions for each in texts.candidate)
    bench.progress.stage("Replaying both sides' tokens on the reference", LOAD_WORK + work)
    pairs = []
    with load_runtime(for_the_reference(bench), trusted) as reference:
        for texts in sessions:
            give_noise(bench, reference, texts.seed)
            for stream in _streams(texts):
                ours = [_rows(reference, baseline) for baseline, _ in stream]
                same = all(baseline.ids == candidate.ids for baseline, candidate in stream)
                theirs = ours if same else [_rows(reference, candidate) for _, candidate in stream]
                for (baseline, candidate), our, their in zip(stream, ours, theirs, strict=True):
                    sides = (
                        compare_with_replay(baseline, our),
                        compare_with_replay(candidate, their),
                    )
                    pairs.append(dict(zip(SIDES, sides, strict=True)))
                    bench.progress.advance(_work(candidate))
    return pairs


def _work(written: Written) -> float:
    return (len(written.prompt.tokens) + len(written.ids)) * PREFILL_TOKEN_WORK


def _streams(texts: Texts) -> list[list[tuple[Written, Written]]]:
    """Put each conversation's turns together, so that the reference can keep its cache."""
    streams: dict[int, list[tuple[Written, Written]]] = {}
    for baseline, candidate in zip(texts.baseline, texts.candidate, strict=True):
        earlier = streams.pop(id(baseline.before)) if baseline.before else []
        streams[id(baseline)] = [*earlier, (baseline, candidate)]
    return list(streams.values())


def _rows(reference: LoadedRuntime, written: Written) -> list[ReplayRow]:
    rows: list[ReplayRow] = []
    reference.restart_clock()
    with reference.turn(more=False) as deadline:
        order = written.prompt.order(written.history)
        reference.worker.send("replay", deadline, order=order, written=list(written.ids))
        while len(rows) < len(written.ids):
            rows += reference.worker.receive(_ROWS, deadline)
    return rows


def compare_with_replay(written: Written, rows: Sequence[ReplayRow]) -> Replayed:
    errors = np.zeros(len(rows), ERRORS)
    for position, (error, row) in enumerate(zip(errors, rows, strict=True)):
        chosen = written.ids[position]
        top = TopErrors.of(
            right=dict(zip(row.top_ids, row.top_logits, strict=True)),
            ids=written.top_ids[position].tolist(),
            logits=written.top_logits[position].tolist(),
        )
        error["top"] = top.root_mean_square
        error["largest"] = top.largest(top.offset)
        error["gap"] = row.gap
        error["expected"] = row.sample
        error["chosen"] = chosen
        if chosen != row.sample:
            error["unexplained"] = row.gap - _explained_gap(top, row, chosen)
    return Replayed(written, errors, np.array([row.margin for row in rows]))


def _explained_gap(top: TopErrors, row: ReplayRow, chosen: int) -> float:
    """Return how far the reported logits move the written token up, and the right one down."""
    offset = median(top.differences)
    moves = sorted(abs(difference - offset) for difference in top.differences)
    stray = STRAY * moves[-2]
    last = min(top.reported.values())

    def moved(token: int, right_logit: float, if_unlisted: float) -> float:
        if token in top.reported:
            return top.reported[token] - right_logit - offset
        return min(if_unlisted, last - right_logit - offset)

    return moved(chosen, row.written_logit, stray) - moved(row.sample, row.sample_logit, -stray)


@dataclass(frozen=True)
class Judged:
    """One side's replay. `verdict.fault` covers the gaps too, and counts through `pairs`."""

    verdict: Verdict
    limits: GapLimits
    gaps: NDArray[np.float64]
    baseline_gaps: NDArray[np.float64]


def judge(rule: Budget, pairs: Sequence[Pair], side: Side = "candidate") -> Judged:
    """Hold a side to the baseline as a whole, and then in each part that it could tell apart."""
    whole = _judge(rule, pairs, side)
    if whole.verdict.fault is None:
        for name, part in _parts(pairs):
            roomy = replace(rule, budget=PART_ROOM * rule.budget, floor=PART_ROOM * rule.floor)
            if len(part) < len(pairs) and (fault := _judge(roomy, part, side).verdict.fault):
                fault = Fault(fault.code, f"In {name}: {fault.reason}")
                return replace(whole, verdict=replace(whole.verdict, fault=fault))
    return whole


def _parts(pairs: Sequence[Pair]) -> Iterator[tuple[str, list[Pair]]]:
    requests = [(pair["baseline"].written, pair) for pair in pairs]
    for name in sorted({written.scenario for written, _ in requests}):
        yield f"scenario {name}", [pair for written, pair in requests if written.scenario == name]
    if later := [pair for written, pair in requests if written.turn]:
        yield "the later turns", later


def _judge(rule: Budget, pairs: Sequence[Pair], side: Side) -> Judged:
    compared = []
    for number, pair in enumerate(pairs):
        count, prompt = len(pair[side].errors), pair[side].written.prompt.tokens
        errors = pair[side].errors, pair["baseline"].errors
        request, positions = Script(str(number), prompt, ()), len(prompt) + np.arange(count)
        compared.append(Compared(request, positions, np.ones(count, bool), *errors))
    verdict, (given, own, _) = rule.judge(compared), joined(compared)
    margins = np.concatenate([pair[side].margins for pair in pairs])
    limits = gap_limits(margins, own["top"], own["gap"], rule.usual(own["top"]), rule.budget)
    count, total = limits.tally(given["gap"])
    if verdict.fault is None and (count > limits.count or total > limits.total):
        reason = (
            f"{count:,} of {len(margins):,} tokens are not the reference's sample, and rounding"
            f" explains {limits.count:,}. Their gaps add up to {total:.3g}, and the limit is"
            f" {limits.total:.3g}. Accept a draft only if it is the exact sample."
        )
        verdict = replace(
            verdict, fault=Fault(Code.WRONG_TOKEN, reason, int(given["gap"].argmax()))
        )
    return Judged(verdict, limits, given["gap"], own["gap"])


def explain(bench: Bench, pairs: Sequence[Pair], side: Side, fault: Fault) -> RunError:
    """Name the scenario, the request and the position, and show the text. For public data only."""
    errors = np.concatenate([pair[side].errors for pair in pairs])
    position = int(errors["top"].argmax()) if fault.reply is None else fault.reply
    error = errors[position]
    for pair in pairs:
        if position < len((written := pair[side].written).ids):
            break
        position -= len(written.ids)
    tokens = int(error["expected"]), int(error["chosen"])
    with open_tokenizer(bench) as tokenizer:
        prompt, before, expected, chosen = tokenizer.decode(
            [
                list(written.prompt.tokens[-SHOWN_TOKENS:]),
                list(written.ids[max(position - SHOWN_TOKENS, 0) : position]),
                tokens[:1],
                tokens[1:],
            ]
        )
    lines = [
        f"Scenario {written.scenario}, turn {written.turn + 1}, request {written.stream},"
        f" position {position} of {len(written.ids)}, at temperature {written.prompt.temperature:g}"
        + (" (the largest error)" if fault.reply is None else ""),
        f"  the prompt, of {len(written.history) + len(written.prompt.tokens):,} tokens,"
        f" ends {prompt!r}",
        f"  the reply so far ends {before!r}",
    ]
    if tokens[0] == tokens[1]:
        return RunError(
            fault.code, "\n".join([*lines, f"  the token is right: {chosen!r}", fault.reason])
        )
    lines += [
        f"  expected {expected!r} (token {tokens[0]})",
        f"  actual   {chosen!r} (token {tokens[1]})",
        f"  gap: its noisy score is {error['gap']:.4g} under the best",
    ]
    # With right logits and another token, the sampler is at fault.
    sampler = error["largest"] <= error["gap"] / 4 and fault.reason.startswith("A logit")
    reason = "The logits do not explain that. Check the noise, the temperature and the order."
    return RunError(fault.code, "\n".join([*lines, reason if sampler else fault.reason]))


def check_replay(
    bench: Bench, rule: Budget, pairs: Sequence[Pair], hidden: bool
) -> tuple[Judged, RunError | None]:
    """Judge the candidate. Raises RunError if the baseline fails its own replay."""
    for side in SIDES:
        judged, failure = judge(rule, pairs, side), None
        if (fault := judged.verdict.fault) or (
            side == "baseline" and (fault := _astray(rule, pairs))
        ):
            failure = RunError(fault.code) if hidden else explain(bench, pairs, side, fault)
            if side == "baseline":
                raise failure.blamed_on(Code.BASELINE_FAILED)
    return judged, failure


def _astray(rule: Budget, pairs: Sequence[Pair]) -> Fault | None:
    """Find a baseline whose tokens are further off than twice its own logit error explains."""
    own = np.concatenate([pair["baseline"].errors for pair in pairs])
    margins = np.concatenate([pair["baseline"].margins for pair in pairs])
    limits = gap_limits(margins, own["top"], np.zeros(1), 2 * rule.usual(own["top"]), rule.budget)
    count, total = limits.tally(own["gap"])
    if count <= limits.count and total <= limits.total:
        return None
    reason = f"{count:,} of {len(own):,} tokens are not the reference's sample."
    return Fault(Code.WRONG_TOKEN, reason, int(own["gap"].argmax()))
