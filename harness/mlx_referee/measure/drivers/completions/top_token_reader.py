"""Reads timed text on a side that shows only its best tokens, as a server does."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from mlx_referee.completions import TIMED_MODEL, CompletionRequest, EngineSetup, Piece
from mlx_referee.measure.drivers.completions.client import CompletionsClient
from mlx_referee.measure.drivers.completions.likelihood import TextReading, temperatures_for
from mlx_referee.measure.scenarios.turns import Completion

TOKENS_A_REPLY = 16
"""Each token is a request of its own, so only so many are read, from near the reply's end."""
_UNSURE_TOKENS = 4
"""A reply ends in a stand-in for each token that the server counted and did not name."""
_BEST_TOKENS = 64
_LEAST_REST = 1e-9


class TopTokenReader:
    def __init__(
        self, client: CompletionsClient, vocabulary: int, special_tokens: Collection[int]
    ) -> None:
        """A server may be kept from its special tokens, so they are left out of the reckoning."""
        self._client = client
        self._vocabulary = vocabulary
        self._special_tokens = special_tokens

    def read(self, completion: Completion) -> TextReading:
        """Raises DeclinedError if the side gives no log-probabilities."""
        written = tuple(completion.ids)
        start = max(len(written) - _UNSURE_TOKENS - TOKENS_A_REPLY, 0)
        script = written[start : start + TOKENS_A_REPLY]
        request = CompletionRequest(
            tokens=(*completion.history, *completion.prompt.tokens, *written[:start]),
            script=script,
            max_tokens=len(script),
            logprobs=True,
            top_tokens=_BEST_TOKENS,
        )
        (reply,) = self._client.complete(TIMED_MODEL, EngineSetup(prefix_cache="memory"), [request])
        return self.reading_of(reply.pieces, completion.prompt.temperature)

    def reading_of(self, pieces: Sequence[Piece], temperature: float) -> TextReading:
        temperatures = temperatures_for(temperature)
        rows = [
            [self._logprob(piece, each) for each in temperatures]
            for piece in pieces
            if piece.top_ids and piece.token not in self._special_tokens
        ]
        logprobs = np.array(rows).reshape(len(rows), len(temperatures))
        return TextReading.of(logprobs, self._vocabulary, greedy=temperature == 0)

    def _logprob(self, piece: Piece, temperature: float) -> float:
        """All the other tokens count as one outcome, and as if each were as likely as the last."""
        best = dict(zip(piece.top_ids, piece.top_logprobs, strict=True))
        last = piece.top_logprobs[-1]
        rest = max(1 - sum(map(math.exp, best.values())), _LEAST_REST)
        of_the_rest = math.log(rest) - last + last / temperature
        scores = {
            token: logprob / temperature
            for token, logprob in best.items()
            if token not in self._special_tokens
        }
        total = np.logaddexp.reduce([of_the_rest, *scores.values()])
        return float(scores.get(piece.token, of_the_rest) - total)
