"""Generation as mlx-lm does it: its pipelined loop, its batching and its prompt cache."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.models.cache import LRUPromptCache, make_prompt_cache
from mlx_lm.utils import dequantize_model, load_model

from mlx_referee import Context, Request, Token

PYTHON_BYTES = 500_000_000
CUDNN_TOKENS = 16_384
HELPER = ThreadPoolExecutor(1)
"""Makes the noise and finds the best logits. In mlx-lm's own thread, those slow a GPU's loop."""
Step = list[tuple[int, int, mx.array]]
"""For each request that gets a token: its index, that token, and the log-probabilities."""


class Stock:
    def __init__(self, model: Any, context: Context) -> None:
        self.model = model
        self.cache: list[Any] = []
        self.prompts = LRUPromptCache(max_size=64, max_bytes=context.memory_bytes // 8)
        self.batches = all(hasattr(layer, "merge") for layer in make_prompt_cache(model))

    def generate(self, requests: Sequence[Request]) -> Iterator[Token]:
        if len(requests) > 1 and self.batches:
            yield from self.batch(requests)
        else:
            for index in range(len(requests)):
                yield from self.stream(requests, index)

    def stream(self, requests: Sequence[Request], index: int) -> Iterator[Token]:
        request = requests[index]
        (cache, rest), held = self.recall(request.tokens), list(request.tokens)
        steps = generate_step(
            mx.array(rest),
            self.model,
            max_tokens=request.max_tokens,
            sampler=sampler_for(request),
            prompt_cache=cache,
        )
        for token in tokens_of([(index, int(token), logprobs)] for token, logprobs in steps):
            held.append(token.id)
            yield token
        mx.eval([layer.state for layer in cache])  # mlx-lm has begun one more step
        self.prompts.insert_cache("model", held, cache)

    def batch(self, requests: Sequence[Request]) -> Iterator[Token]:
        caches, rests = zip(*(self.recall(request.tokens) for request in requests), strict=True)
        generator = BatchGenerator(self.model)
        generator.insert(
            list(rests),
            [request.max_tokens for request in requests],
            caches=list(caches),
            all_tokens=[r.tokens[: -len(rest)] for r, rest in zip(requests, rests, strict=True)],
            samplers=[sampler_for(request) for request in requests],
        )

        def steps() -> Iterator[Step]:
            while responses := generator.next_generated():
                yield [(each.uid, each.token, each.logprobs) for each in responses]
                for each in responses:
                    if each.finish_reason:
                        self.prompts.insert_cache("model", each.all_tokens, each.prompt_cache)

        yield from tokens_of(steps())
        generator.close()

    def recall(self, tokens: list[int]) -> tuple[list[Any], list[int]]:
        """Return a cache that holds as much of the prompt as is known, and the rest of it."""
        cache, rest = self.prompts.fetch_nearest_cache("model", tokens)
        return (cache, rest) if cache and rest else (make_prompt_cache(self.model), list(tokens))

    # The referee replays both sides' tokens through these three. Only a baseline needs them.

    def begin(self, tokens: list[int]) -> mx.array:
        self.cache = make_prompt_cache(self.model)
        return self.step(tokens)

    def step(self, tokens: list[int]) -> mx.array:
        return self.step_all(tokens)[-1]

    def step_all(self, tokens: list[int]) -> mx.array:
        logits: mx.array = self.model(mx.array([tokens]), cache=self.cache)
        return logits[0]


def sampler_for(request: Request) -> Callable[[mx.array], mx.array]:
    """Return an mlx-lm sampler that uses the request's noise, one position after another."""

    def noise_at(position: int) -> mx.array:
        noise = request.noise(position)
        noise *= request.temperature or 1  # the same argmax, and the sum is in float32
        return mx.array(noise)

    positions, ahead = count(1), HELPER.submit(noise_at, 0)

    def sample(logprobs: mx.array) -> mx.array:
        nonlocal ahead
        noise, ahead = ahead.result(), HELPER.submit(noise_at, next(positions))
        return mx.argmax(logprobs + noise, axis=-1)

    return sample


def tokens_of(steps: Iterable[Step]) -> Iterator[Token]:
    """Find each step's best logits during the next step. Only a first token is not kept waiting."""
    begun: set[int] = set()
    late: Iterator[Token] = iter(())
    for step in steps:
        yield from late
        indexes, ids, logprobs = zip(*step, strict=True)
        mx.eval(logprobs)
        late = HELPER.map(Token.from_logits, indexes, ids, logprobs)
        if not begun.issuperset(indexes):
            begun.update(indexes)
            yield from late
    yield from late


def load_weights(weights: Path, context: Context) -> Any:
    # On CUDA, cuDNN's attention builds a plan for each new length, which only long prompts repay.
    if context.max_tokens < CUDNN_TOKENS:
        os.environ["MLX_CUDA_USE_CUDNN_SDPA"] = "0"
    model, _ = load_model(weights, lazy=True)
    on_cpu = mx.default_device() == mx.Device(mx.cpu)
    # The reference is recorded in float32, which is also the only type that a CPU's BLAS speeds up.
    if context.float32 or on_cpu:
        model.set_dtype(mx.float32)
    # Quantised layers bypass the BLAS, and are some twenty times slower there.
    if on_cpu and can_dequantise(model, context.memory_bytes):
        dequantize_model(model).set_dtype(mx.float32)
    mx.eval(model.parameters())
    return model


def can_dequantise(model: Any, memory_bytes: int) -> bool:
    """Say whether the packed and the float32 weights fit in memory together."""
    packed = [layer for layer in model.modules() if "scales" in layer and hasattr(layer, "bits")]
    if not packed or any("global_scale" in layer for layer in packed):  # mlx-lm would drop that
        return False
    unpacked = sum(layer.weight.nbytes * 32 // layer.bits for layer in packed)
    held = sum(array.nbytes for _, array in tree_flatten(model.parameters()))  # type: ignore[misc]
    return bool(held + unpacked + PYTHON_BYTES < memory_bytes)
