"""Drives mlx-lm through its own generation loop, sampler, batching and prompt cache.

It has to suit many releases, so it looks for what has moved, and says what a release lacks.
"""

from collections.abc import Callable, Iterator, Sequence
from inspect import signature
from itertools import count
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_referee.sampling import Request, Token
from mlx_referee.worker.engines.mlx_lm_completions import options as loop_options
from mlx_referee.worker.engines.mlx_lm_completions.completer import MlxLmCompleter
from mlx_referee.worker.engines.mlx_lm_completions.library import find, load_model
from mlx_referee.worker.engines.mlx_lm_completions.prefixes import prompt_cache_class
from mlx_referee.worker.interface import Context

SHARPNESS = 2.0**24
"""Scores times this leave a sound sampler one choice, so its own randomness does not count."""


class MlxLm:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._stream_generate = find("stream_generate", "utils", "generate")
        self._make_sampler = find("make_sampler", "sample_utils")
        self._make_cache = find("make_prompt_cache", "models.cache")
        self._prompts = prompt_cache_class()()
        self._batcher = find("BatchGenerator", "generate")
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

    # Both sides' tokens are replayed through these three, on BASE in float32.

    def begin(self, tokens: list[int]) -> Any:
        self._cache = self._make_cache(self._model)
        return self.step(tokens)

    def step(self, tokens: list[int]) -> Any:
        return self.step_all(tokens)[-1]

    def step_all(self, tokens: list[int]) -> Any:
        return self._model(mx.array([tokens]), cache=self._cache)[0]


def load(weights: Path, context: Context) -> MlxLm:
    float32 = context.float32 or not context.on_gpu  # a CPU's BLAS speeds up no other type
    model, tokenizer = load_model(weights, context, float32=float32)
    tokenizer.eos_token_ids = set()  # as mlx_lm.benchmark does: each request has its full length
    return MlxLm(model, tokenizer)


def load_completer(weights: Path, context: Context, options: dict[str, Any]) -> MlxLmCompleter:
    return MlxLmCompleter(weights, context, options)


def option_names() -> list[str]:
    return loop_options.option_names()
