"""Gets from a user's runtime.py the completions that its members allow: greedy ones, of tokens."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mlx_referee.completions import (
    CompletionRequest,
    DeclinedError,
    Ending,
    EngineSetup,
    EngineTraits,
    Piece,
)
from mlx_referee.sampling import Floats, as_floats
from mlx_referee.worker.completer import finite
from mlx_referee.worker.float_type import runtime_float_type
from mlx_referee.worker.generation import Generation
from mlx_referee.worker.interface import Context

_KNOWN_SETUP = {"batched", "prefix_cache"}
_KNOWN_REQUEST = {"tokens", "max_tokens", "logprobs"}


class RuntimeCompleter:
    def __init__(self, runtime: Any, context: Context) -> None:
        self._runtime = runtime
        self._context = context
        self._batched = False
        self._generation: Generation | None = None

    def traits(self) -> EngineTraits:
        has_logits = hasattr(self._runtime, "begin")
        return EngineTraits(
            float_type=runtime_float_type(self._runtime, self._context) if has_logits else "",
            prefill_step=self._context.chunk_tokens,
            normalises=False,
        )

    def set_up(self, setup: EngineSetup) -> None:
        _refuse_unknown(set(setup.given()) - _KNOWN_SETUP)
        lacks = getattr(self._runtime, "lacks", ())
        if setup.batched and ("batch" in lacks or not hasattr(self._runtime, "generate")):
            raise DeclinedError("it does not batch")
        if setup.prefix_cache == "file" or (setup.prefix_cache == "memory" and "turns" in lacks):
            raise DeclinedError("it has no such cache")
        self._batched = setup.batched

    def complete(self, requests: Sequence[CompletionRequest]) -> Iterator[Piece | Ending]:
        for request in requests:
            _refuse_unknown(set(request.given()) - _KNOWN_REQUEST)
        indexes = range(len(requests))
        for group in [indexes] if self._batched else [[index] for index in indexes]:
            messages = [_greedy_message(requests[index]) for index in group]
            for token in self._started().generate(messages):
                if token is not None:
                    yield Piece(
                        request=group[token.request],
                        token=token.id,
                        top_ids=tuple(token.top_ids),
                        top_logprobs=tuple(finite(token.top_logits).tolist()),
                    )
            yield from (Ending(request=index, reason="length") for index in group)

    def plain_logits(self, tokens: Sequence[int], positions: Sequence[int]) -> Floats:
        """A runtime has no pass without a cache. It takes steps, but prefills for the last row."""
        generation = self._started()
        prompt_end = positions[0] + 1
        steps = generation.logits_after(
            list(tokens[:prompt_end]), list(tokens[prompt_end : positions[-1]]), anew=True
        )
        rows = list(steps)[: positions[-1] - positions[0]]
        rows += generation.logits_after(list(tokens[: positions[-1] + 1]), [], anew=True)
        return np.stack([rows[position - positions[0]] for position in positions])

    def read_logits(self, tokens: Sequence[int], first: int) -> Iterator[Floats]:
        return self._started().logits_after(list(tokens[:first]), list(tokens[first:-1]), anew=True)

    def decode_logits(self, tokens: Sequence[int], first: int) -> Iterator[Floats]:
        yield from self._started().logits_after(list(tokens[:first]), [], anew=True)
        for token in tokens[first:-1]:
            yield as_floats(self._runtime.step([token]))

    def dequantise(self) -> None:
        """A runtime's weights are its own affair."""

    def _started(self) -> Generation:
        if not (hasattr(self._runtime, "begin") and hasattr(self._runtime, "step")):
            raise DeclinedError("it has no begin() and step()")
        if self._generation is None:
            vocabulary = len(as_floats(self._runtime.begin([0])))
            self._generation = Generation(self._runtime, self._context, "checks", vocabulary)
        return self._generation


def _greedy_message(request: CompletionRequest) -> dict[str, Any]:
    offsets = [0] * request.max_tokens
    return {"tokens": list(request.tokens), "temperature": 0, "offsets": offsets, "stop_tokens": []}


def _refuse_unknown(settings: set[str]) -> None:
    if settings:
        raise DeclinedError(f"a runtime.py has no {min(settings)}")
