"""Replays what both sides wrote on the reference, off the clock, to find each token's errors."""

from collections.abc import Sequence
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from mlx_referee.measure.accuracy import Errors, ReplyError, RequestErrors, TopErrors, as_errors
from mlx_referee.measure.bench import LOAD_WORK, PREFILL_TOKEN_WORK, Bench
from mlx_referee.measure.drivers.shared_noise.streaming import give_noise, vocabulary_of
from mlx_referee.measure.reference import ReferenceWorker
from mlx_referee.measure.runtime import LoadedRuntime, threads_for
from mlx_referee.measure.scenarios.turns import Completion, TurnResult, completions_of
from mlx_referee.sampling import ReplayRow

STRAY = 10
"""How far a logit that a reply leaves out may have moved, over the second largest listed move.

A flipped expert moves every logit. So one that has moved alone says nothing about the others.
"""
_ROWS: Any = list[ReplayRow]


class PairedCompletions(NamedTuple):
    """What both sides wrote for one request."""

    baseline: Completion
    candidate: Completion

    @property
    def work(self) -> float:
        return (self.candidate.prompt_length + len(self.candidate.ids)) * PREFILL_TOKEN_WORK


class _SessionTexts(NamedTuple):
    noise_seed: str
    pairs: list[PairedCompletions]


class TextReplay:
    """It keeps the texts until their errors are asked for, so the reference loads only once."""

    def __init__(self, bench: Bench, reference: ReferenceWorker, at_once: int) -> None:
        """Up to `at_once` references share the sessions out."""
        self._bench = bench
        self._reference = reference
        self._at_once = at_once
        self._sessions: list[_SessionTexts] = []

    def add(
        self, noise_seed: str, baseline: Sequence[TurnResult], given: Sequence[TurnResult]
    ) -> None:
        sides = zip(completions_of(baseline), completions_of(given), strict=True)
        pairs = [PairedCompletions(*both) for both in sides]
        self._sessions.append(_SessionTexts(noise_seed, pairs))

    def errors(self) -> list[RequestErrors]:
        if not self._sessions:
            return []
        progress = self._bench.progress
        work = sum(pair.work for session in self._sessions for pair in session.pairs)
        progress.stage("Replaying both sides' tokens on the reference", LOAD_WORK + work)
        count = min(self._at_once, len(self._sessions))
        with self._reference.several_loaded(count) as references:
            shares = [self._sessions[start :: len(references)] for start in range(len(references))]
            with threads_for([reference.worker for reference in references]) as pool:
                by_reference = list(pool.map(self._replay, references, shares))
        return [each for errors in by_reference for each in errors]

    def _replay(
        self, reference: LoadedRuntime, sessions: Sequence[_SessionTexts]
    ) -> list[RequestErrors]:
        vocabulary = vocabulary_of(self._bench)
        errors: list[RequestErrors] = []
        for session in sessions:
            give_noise(reference, session.noise_seed, vocabulary)
            for conversation in _conversations(session.pairs):
                name = f"{session.noise_seed}/{len(errors)}"
                errors += _replay_conversation(reference, conversation, name)
                self._bench.progress.advance(sum(pair.work for pair in conversation))
        return errors


def _conversations(pairs: Sequence[PairedCompletions]) -> list[list[PairedCompletions]]:
    """Put each stream's turns together, so that the reference can keep its cache."""
    by_last_turn: dict[int, list[PairedCompletions]] = {}
    for pair in pairs:
        before = pair.baseline.before
        earlier = by_last_turn.pop(id(before)) if before else []
        by_last_turn[id(pair.baseline)] = [*earlier, pair]
    return list(by_last_turn.values())


def _replay_conversation(
    reference: LoadedRuntime, conversation: Sequence[PairedCompletions], name: str
) -> list[RequestErrors]:
    """Feed each side's own tokens to the reference. A text that both wrote is replayed once."""
    baseline_rows = [_rows(reference, pair.baseline) for pair in conversation]
    candidate_rows = baseline_rows
    if any(pair.baseline.ids != pair.candidate.ids for pair in conversation):
        candidate_rows = [_rows(reference, pair.candidate) for pair in conversation]
    return [
        request_errors(f"{name}/{turn}", pair, baseline_rows[turn], candidate_rows[turn])
        for turn, pair in enumerate(conversation)
    ]


def _rows(reference: LoadedRuntime, completion: Completion) -> list[ReplayRow]:
    rows: list[ReplayRow] = []
    request = completion.prompt.as_message(completion.history)
    reference.clock.restart()
    with reference.clock.on_clock() as deadline:
        reference.worker.send("replay", deadline, request=request, written=list(completion.ids))
        while len(rows) < len(completion.ids):
            rows += reference.worker.receive(_ROWS, deadline)
    return rows


def request_errors(
    name: str,
    pair: PairedCompletions,
    baseline_rows: Sequence[ReplayRow],
    candidate_rows: Sequence[ReplayRow],
) -> RequestErrors:
    count = len(candidate_rows)
    return RequestErrors(
        name=name,
        request=pair.candidate,
        baseline_request=pair.baseline,
        positions=pair.candidate.prompt_length + np.arange(count),
        has_reference=np.ones(count, bool),
        candidate=_token_errors(pair.candidate, candidate_rows),
        baseline=_token_errors(pair.baseline, baseline_rows),
    )


def _token_errors(completion: Completion, rows: Sequence[ReplayRow]) -> Errors:
    errors = []
    for position, row in enumerate(rows):
        chosen = completion.ids[position]
        top = TopErrors.of(
            right=dict(zip(row.top_ids, row.top_logits, strict=True)),
            ids=completion.top_ids[position].tolist(),
            logits=completion.top_logits[position].tolist(),
        )
        unexplained = 0.0 if chosen == row.sample else row.gap - _explained_gap(top, row, chosen)
        errors.append(
            ReplyError(
                top=top.root_mean_square,
                largest=top.largest,
                gap=row.gap,
                unexplained=unexplained,
                expected=row.sample,
                chosen=chosen,
                margin=row.margin,
            )
        )
    return as_errors(errors)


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
