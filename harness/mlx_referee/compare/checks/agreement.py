"""How far a reply's log-probabilities are from a plain pass, or from the other side's."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mlx_referee.compare.checks.checked_side import CheckedSide, CheckSubject
from mlx_referee.completions import Piece, PlainRow
from mlx_referee.measure.drivers.completions.client import Reply

EXACT = 0.002
"""The most that float32's rounding explains of one token's error, in a short request."""
_SHORT_TOKENS = 1024


def exact_limit(tokens: int) -> float:
    """A position's angle is rounded in proportion to the position."""
    return EXACT * max(tokens / _SHORT_TOKENS, 1)


@dataclass(frozen=True)
class TokenError:
    """One written token beside the plain pass. `position` counts from 0 in its reply."""

    request: str
    position: int
    error: float
    piece: Piece
    plain: PlainRow

    def describe(self) -> str:
        place = f"at token {self.position + 1} of {self.request}"
        reported = _reported(self.piece)
        plain = dict(zip(_ids(self.piece), self.plain.logprobs, strict=True))
        best = self.plain.top_ids[0]
        if self.piece.top_ids[:1] not in ((), (best,)):
            return f"puts token {self.piece.top_ids[0]} first {place}, and the plain pass {best}"
        if not reported:
            return f"writes token {self.piece.token} {place}, and the plain pass prefers {best}"
        token = max(reported, key=lambda each: abs(reported[each] - plain[each]))
        if self.piece.token != best and abs(reported[token] - plain[token]) < self.error:
            return f"writes token {self.piece.token} {place}, and the plain pass prefers {best}"
        return (
            f"gives token {token} a log-probability of {reported[token]:.4g} {place}, and the"
            f" plain pass {plain[token]:.4g}"
        )


def errors_against(
    side: CheckedSide, subject: CheckSubject, replies: Mapping[str, Reply], *, normalised: bool
) -> list[TokenError]:
    """Have a side read each reply in one plain pass in float32, and hold each token to that."""
    errors = []
    for name, reply in replies.items():
        if not reply.pieces:
            continue
        tokens = reply.request.tokens + reply.tokens[:-1]
        positions = list(range(len(reply.request.tokens) - 1, len(tokens)))
        ids = [_ids(piece) for piece in reply.pieces]
        rows = side.plain_pass(subject.in_float32(), tokens, positions, ids)
        for position, (piece, row) in enumerate(zip(reply.pieces, rows, strict=True)):
            error = _error(piece, row, normalised=normalised, greedy=not reply.request.script)
            errors.append(TokenError(name, position, error, piece, row))
    return errors


def first_difference(base: Mapping[str, Reply], head: Mapping[str, Reply], limit: float) -> str:
    """Say where two sides' replies first differ by more than the limit, if they do."""
    for name, base_reply in base.items():
        head_reply = head[name]
        if base_reply.request.tokens != head_reply.request.tokens:
            continue  # it follows one in which they parted at a tie
        pairs = zip(base_reply.pieces, head_reply.pieces, strict=False)
        for position, (base_piece, head_piece) in enumerate(pairs):
            distance = distance_between(base_piece, head_piece)
            if distance > limit:
                return (
                    f"At token {position + 1} of {name}, their log-probabilities are {distance:.2g}"
                    f" apart, and the limit is {limit:.2g}."
                )
            if base_piece.token != head_piece.token:
                if _is_a_tie(base_piece, head_piece.token, limit):
                    break
                return (
                    f"At token {position + 1} of {name}, BASE writes {base_piece.token} and HEAD"
                    f" {head_piece.token}."
                )
        else:
            if len(base_reply.pieces) != len(head_reply.pieces):
                return f"Their replies to {name} have different lengths."
    return ""


def distance_between(base: Piece, head: Piece) -> float:
    """Compare the tokens that both report, and their lists of the best, place by place."""
    base_values = _reported(base)
    head_values = _reported(head)
    shared = base_values.keys() & head_values.keys()
    by_token = [base_values[token] - head_values[token] for token in shared]
    by_place = [a - b for a, b in zip(base.top_logprobs, head.top_logprobs, strict=False)]
    return max(root_mean_square(by_token), root_mean_square(by_place))


def root_mean_square(values: Iterable[float]) -> float:
    squares = [value**2 for value in values]
    return math.sqrt(sum(squares) / len(squares)) if squares else 0.0


def _is_a_tie(piece: Piece, other_token: int, limit: float) -> bool:
    values = _reported(piece)
    if not piece.top_ids:  # with no list of the best, the chosen tokens' own values have agreed
        return False
    return abs(values.get(piece.token, math.inf) - values.get(other_token, -math.inf)) <= 2 * limit


def _ids(piece: Piece) -> Sequence[int]:
    return (piece.token, *piece.top_ids)


def _reported(piece: Piece) -> dict[int, float]:
    reported = dict(zip(piece.top_ids, piece.top_logprobs, strict=True))
    if piece.logprob is not None:
        reported[piece.token] = piece.logprob
    return reported


def _error(piece: Piece, row: PlainRow, *, normalised: bool, greedy: bool) -> float:
    """Take the error of what it reported or, if that is more, how far its choice is from best."""
    plain = dict(zip(_ids(piece), row.logprobs, strict=True))
    misses = np.array([value - plain[token] for token, value in _reported(piece).items()])
    if len(misses) and not normalised:
        misses -= misses.mean()
    gap = row.top_logprobs[0] - plain[piece.token] if greedy else 0
    return max(root_mean_square(misses), gap / 2)  # each of two tied tokens may be off
