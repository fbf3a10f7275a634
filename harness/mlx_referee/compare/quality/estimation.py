"""Estimates a text's grade from the best tokens of both sides. Pure.

To count all other tokens as one outcome would give a bound from below, and so flatter HEAD. They
are taken to be as far off, among themselves, as the tokens that can be seen.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from mlx_referee.completions import Piece, TokenGrade

_LEAST_REST = 1e-6
"""What the best tokens leave is a difference of float32 figures, so less than this is noise."""
_LEAST_LOGPROB = -100.0
_FURTHER_FALL = 0.5
"""A token that has left a side's list is put under its last by this share of the fall so far, or
of the usual move if that is more."""
_RARE_TOKENS_MOVE_MORE = 1.5
"""By about so much in variance, under quantisation. It serves if no rare token can be seen."""
_LEAST_SHARE_TOLD = 0.8

Logprobs = Mapping[int, float]


@dataclass(frozen=True)
class _Outcomes:
    """One side's log-probabilities for the tokens that either side lists, and for all the rest."""

    listed: Logprobs
    rest: float


def estimate_grades(base: Sequence[Piece], head: Sequence[Piece]) -> list[TokenGrade | None]:
    """A position at which either side lists no tokens gets None."""
    pairs = list(zip(base, head, strict=True))
    seen = [(of_base, of_head) for of_base, of_head in pairs if of_base.top_ids and of_head.top_ids]
    deep_variance = _variance_beyond_the_best(seen)
    return [
        _estimate(of_base, of_head, deep_variance) if of_base.top_ids and of_head.top_ids else None
        for of_base, of_head in pairs
    ]


def _estimate(of_base: Piece, of_head: Piece, deep_variance: float | None) -> TokenGrade:
    best = of_base.top_ids[: len(of_head.top_ids)]
    usual_move = math.sqrt(_variance(best, *_outcomes_of(of_base, of_head, usual_move=0)))
    base, head = _outcomes_of(of_base, of_head, usual_move)
    variance = _variance(best, base, head)
    if deep_variance is None:
        deep_variance = _RARE_TOKENS_MOVE_MORE * variance
    kl = sum(_kl_term(base.listed[token], head.listed[token]) for token in base.listed)
    kl += _kl_term(base.rest, head.rest)
    kl += math.exp(base.rest) * max(variance, deep_variance) / 2
    token = of_base.token
    base_logprob = base.listed.get(token, base.rest)
    head_logprob = head.listed.get(token, head.rest)
    if of_base.logprob is not None and of_head.logprob is not None:
        base_logprob = max(of_base.logprob, _LEAST_LOGPROB)
        head_logprob = max(of_head.logprob, _LEAST_LOGPROB)
    return TokenGrade(
        kl=max(kl, 0.0),
        agrees=of_base.top_ids[0] == of_head.top_ids[0],
        base_loss=-base_logprob,
        head_loss=-head_logprob,
    )


def _kl_term(base: float, head: float) -> float:
    """Over all outcomes these add up to the KL divergence, and none of them is negative."""
    return math.exp(base) * (base - head - 1) + math.exp(head)


def _outcomes_of(of_base: Piece, of_head: Piece, usual_move: float) -> tuple[_Outcomes, _Outcomes]:
    """The shorter list says how deep both are read."""
    depth = min(len(of_base.top_ids), len(of_head.top_ids))
    tokens = {*of_base.top_ids[:depth], *of_head.top_ids[:depth]}
    base = _told(of_base, tokens)
    head = _told(of_head, tokens)
    return (
        _completed(base, of_base.top_logprobs[-1], head, usual_move),
        _completed(head, of_head.top_logprobs[-1], base, usual_move),
    )


def _told(piece: Piece, tokens: set[int]) -> Logprobs:
    told = dict(zip(piece.top_ids, piece.top_logprobs, strict=True))
    if piece.logprob is not None:
        told[piece.token] = piece.logprob
    return {token: max(told[token], _LEAST_LOGPROB) for token in tokens if token in told}


def _completed(own: Logprobs, last: float, other: Logprobs, usual_move: float) -> _Outcomes:
    """Guess at the tokens that only the other side lists, within what this side has left."""
    left = max(1 - sum(map(math.exp, own.values())), _LEAST_REST)
    missing = other.keys() - own.keys()
    highest = min(last, math.log(left / (len(missing) + 1)))
    guesses = {}
    for token in missing:
        fall = max(other[token] - highest, usual_move)
        guesses[token] = max(highest - _FURTHER_FALL * fall, _LEAST_LOGPROB)
    rest = math.log(left - sum(map(math.exp, guesses.values())))
    return _Outcomes({**own, **guesses}, rest)


def _variance(best: Sequence[int], base: _Outcomes, head: _Outcomes) -> float:
    """Say how unevenly HEAD has moved BASE's best tokens. Its own are there because they rose."""
    moves = [head.listed[token] - base.listed[token] for token in best]
    mean = fmean(moves)
    return sum((move - mean) ** 2 for move in moves) / max(len(moves) - 1, 1)


def _variance_beyond_the_best(pairs: Sequence[tuple[Piece, Piece]]) -> float | None:
    """The text's own rare tokens are a sample of the rest, and only they show a loss there.

    If a side tells of a token only while it is in its list, the sample is not a fair one.
    """
    rare = [
        (of_base, of_head)
        for of_base, of_head in pairs
        if of_base.token not in of_base.top_ids[: len(of_head.top_ids)]
    ]
    squares = []
    for of_base, of_head in rare:
        if of_base.logprob is not None and of_head.logprob is not None:
            base, head = _outcomes_of(of_base, of_head, usual_move=0)
            move = max(of_head.logprob, _LEAST_LOGPROB) - max(of_base.logprob, _LEAST_LOGPROB)
            squares.append(_as_a_square(move - (head.rest - base.rest)))
    return fmean(squares) if len(squares) > _LEAST_SHARE_TOLD * len(rare) else None


def _as_a_square(move: float) -> float:
    """A token that is all but ruled out costs about its move, and not the square of that."""
    loss = abs(move)
    return move**2 if loss < 2 else 2 * loss
