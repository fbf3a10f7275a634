"""Drives mlx-lm through its own generation loop, sampler, batching and prompt cache.

It has to suit many releases, so it looks for what has moved, and says what a release lacks.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from importlib import import_module
from inspect import signature
from itertools import count
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_referee.sampling import Request, Token
from mlx_referee.worker.interface import Context

SHARPNESS = 2.0**24
"""Scores times this leave a sound sampler one choice, so its own randomness does not count."""


def _find(name: str, *modules: str) -> Any:
    """Return `name` from the first of these modules of mlx-lm that has it, or else None."""
    for module in modules:
        if found := getattr(import_module(f"mlx_lm.{module}"), name, None):
            return found
    return None


class LastPrompt:
    """Stands in for the prompt cache of later releases, as `mlx_lm.chat` goes on from one turn."""

    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._cache: Any = None

    def fetch_nearest_cache(self, model: str, tokens: list[int]) -> tuple[Any, list[int]]:
        held = len(self._tokens)
        if tokens[:held] == self._tokens:
            return self._cache, tokens[held:]
        return None, tokens

    def insert_cache(self, model: str, tokens: list[int], cache: Any) -> None:
        self._tokens = tokens
        self._cache = cache


class MlxLm:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._stream_generate = _find("stream_generate", "utils", "generate")
        self._generate_step = _find("generate_step", "utils", "generate")
        self._make_sampler = _find("make_sampler", "sample_utils")
        self._make_cache = _find("make_prompt_cache", "models.cache")
        prompt_cache_class = _find("LRUPromptCache", "models.cache", "server") or LastPrompt
        self._prompts = prompt_cache_class()
        self._batcher = _find("BatchGenerator", "generate")
        self._cache = self._make_cache(model)
        batches = (
            self._batcher is not None
            and "samplers" in signature(self._batcher.insert).parameters
            and all(hasattr(layer, "merge") for layer in self._cache)
        )
        self.lacks = [] if batches else ["batch"]

    def generate(self, requests: Sequence[Request]) -> Iterator[Token]:
        if len(requests) > 1:
            return self._batch(requests)
        return self._stream(requests[0])

    def _stream(self, request: Request) -> Iterator[Token]:
        cache, rest = self._prompts.fetch_nearest_cache("model", list(request.tokens))
        if not (cache and rest):
            cache = self._make_cache(self._model)
            rest = request.tokens
        responses = self._stream_generate(
            self._model,
            self._tokenizer,
            list(rest),
            max_tokens=request.max_tokens,
            sampler=self._sampler(request),
            prompt_cache=cache,
        )
        held = list(request.tokens)
        for position, response in enumerate(responses):
            if position < request.max_tokens:  # early releases repeat the last token
                held.append(int(response.token))
                yield Token.from_logits(0, held[-1], response.logprobs)
        mx.eval([layer.state for layer in cache])  # mlx-lm has begun one more step
        self._prompts.insert_cache("model", held, cache)

    def _batch(self, requests: Sequence[Request]) -> Iterator[Token]:
        batcher = self._batcher(self._model)
        uids = batcher.insert(
            [list(request.tokens) for request in requests],
            [request.max_tokens for request in requests],
            samplers=[self._sampler(request) for request in requests],
        )
        advance = getattr(batcher, "next_generated", batcher.next)
        while responses := advance():
            for response in responses:
                yield Token.from_logits(uids.index(response.uid), response.token, response.logprobs)
        batcher.close()

    def _sampler(self, request: Request) -> Callable[[mx.array], Any]:
        """Add the request's noise, one position after another, and let mlx-lm's sampler choose."""
        positions = count()
        own_sampler = self._make_sampler(request.temperature)

        def sample(logprobs: mx.array) -> Any:
            noise = request.noise(next(positions))
            noise *= request.temperature or 1
            scores = logprobs + mx.array(noise)
            return own_sampler((scores - scores.max()) * SHARPNESS)

        return sample

    def sample(self, logprobs: list[float], temperature: float, count: int) -> list[int]:
        sampler = self._make_sampler(temperature)
        drawn = sampler(mx.array([logprobs] * count)).tolist()
        if temperature:
            return list(drawn)
        # The loop has a greedy sampler of its own, for callers that give it none.
        steps = self._generate_step(
            mx.array([0]), self._model, logits_processors=[lambda *_: mx.array([logprobs])]
        )
        return [*drawn[1:], int(next(steps)[0])]

    # Both sides' tokens are replayed through these three, on BASE in float32.

    def begin(self, tokens: list[int]) -> Any:
        self._cache = self._make_cache(self._model)
        return self.step(tokens)

    def step(self, tokens: list[int]) -> Any:
        return self.step_all(tokens)[-1]

    def step_all(self, tokens: list[int]) -> Any:
        return self._model(mx.array([tokens]), cache=self._cache)[0]


def load(weights: Path, context: Context) -> MlxLm:
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers would load it, slowly
    if not mx.metal.is_available():  # early releases take Metal for granted, to wire its memory
        for name in ("mlx_lm.utils", "mlx_lm.generate"):
            vars(import_module(name))["wired_limit"] = lambda *_, **__: nullcontext()
    model, tokenizer = import_module("mlx_lm").load(str(weights), lazy=True)
    tokenizer._eos_token_ids = set()  # as mlx_lm.benchmark does: each request has its full length
    if context.float32 or not context.on_gpu:  # a CPU's BLAS speeds up no other type
        model.set_dtype(mx.float32)
    mx.eval(model.parameters())
    return MlxLm(model, tokenizer)
