"""Runs a runtime's free generation, and the reference's replay of what a side wrote."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from mlx_referee import protocol, sampling
from mlx_referee.sampling import Floats, ReplayRow, Request, Token
from mlx_referee.worker.backend import wait_for_metal
from mlx_referee.worker.interface import Context
from mlx_referee.worker.logits import InvalidLogitsError

_ROWS_A_REPLY = 128
_FAR = 1e9
"""In the place of infinity, which JSON lacks."""


class InvalidTokenError(Exception):
    kind = protocol.ERROR_INVALID_TOKEN


class Generation:
    def __init__(self, runtime: Any, context: Context, seed: str, vocabulary: int) -> None:
        self._runtime = runtime
        self._chunk = context.chunk_tokens
        self._table = sampling.noise_table(seed, vocabulary)
        self._held: list[int] = []

    def generate(self, messages: Sequence[dict[str, Any]]) -> Iterator[Token | None]:
        """Yield each token as it comes, and then None."""
        requests = [self._request(**message) for message in messages]
        generate = getattr(self._runtime, "generate", self._plain_loop)
        for token in generate(requests):
            try:
                request, chosen, ids, logits = token
                yield Token(int(request), int(chosen), _listed(ids, int), _listed(logits, float))
            except (TypeError, ValueError):
                raise InvalidTokenError(f"generate() yielded a malformed {type(token)}.") from None
        wait_for_metal()
        yield None

    def replay(self, message: dict[str, Any], written: list[int]) -> Iterator[list[ReplayRow]]:
        """Yield a `ReplayRow` for each written token, several at a time."""
        request = self._request(**message)
        rows = []
        for position, logits in enumerate(self.logits_after(request.tokens, written[:-1])):
            rows.append(_replay_row(request, position, logits, written[position]))
            if len(rows) == _ROWS_A_REPLY or position == len(written) - 1:
                yield rows
                rows = []

    def _request(
        self, tokens: list[int], temperature: float, offsets: list[int], stop_tokens: list[int]
    ) -> Request:
        return Request(
            tokens=tokens,
            max_tokens=len(offsets),
            temperature=temperature,
            _table=self._table,
            _offsets=offsets,
            _stop_tokens=stop_tokens,
        )

    def _plain_loop(self, requests: Sequence[Request]) -> Iterator[Token]:
        for index, request in enumerate(requests):
            logits = self._prefill(request.tokens, held=0)
            for position in range(request.max_tokens):
                (token,) = sampling.verify(requests, index, position, self._checked(logits))
                yield token
                if position + 1 < request.max_tokens:
                    logits = self._runtime.step([token.id])

    def _prefill(self, tokens: list[int], held: int) -> Any:
        for start in range(held, len(tokens), self._chunk):
            call = self._runtime.step if start else self._runtime.begin
            logits = sampling.as_floats(call(tokens[start : start + self._chunk]))
        return logits

    def _checked(self, logits: Any) -> Floats:
        values = sampling.as_floats(logits)
        size = len(self._table) - sampling.NOISE_OFFSETS
        if values.shape != (size,):
            raise InvalidLogitsError(f"The logits have shape {values.shape}, not ({size},).")
        return values

    def logits_after(
        self, prompt: list[int], fed: list[int], anew: bool = False
    ) -> Iterator[Floats]:
        """Yield the logits before each output token.

        Unless `anew`, a later turn goes on from the one before. With `step_all`, a chunk takes one
        pass.
        """
        held = len(self._held)
        goes_on = not anew and held < len(prompt) and prompt[:held] == self._held
        self._held = prompt + fed
        yield self._checked(self._prefill(prompt, held if goes_on else 0))
        if step_all := getattr(self._runtime, "step_all", None):
            for start in range(0, len(fed), self._chunk):
                yield from sampling.as_floats(step_all(fed[start : start + self._chunk]))
        else:
            yield from (sampling.as_floats(self._runtime.step([token])) for token in fed)


def _replay_row(request: Request, position: int, logits: Floats, written: int) -> ReplayRow:
    scores = sampling.noisy_scores(request, position, logits)
    best = Token.from_logits(0, int(scores.argmax()), logits)
    best_score = float(scores[best.id])
    gap = best_score - float(scores[written])
    scores[best.id] = -math.inf
    return ReplayRow(
        sample=best.id,
        sample_logit=float(logits[best.id]),
        written_logit=max(float(logits[written]), -_FAR),
        gap=min(gap, _FAR),
        margin=min(best_score - float(scores.max()), _FAR),
        top_ids=list(best.top_ids),
        top_logits=list(best.top_logits),
    )


def _listed(values: Any, kind: type) -> list[Any]:
    return list(map(kind, values.tolist() if hasattr(values, "tolist") else values))
