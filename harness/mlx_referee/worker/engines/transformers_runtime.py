"""Drives transformers on PyTorch through `generate`, with its batching and its cache."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessorList

from mlx_referee.sampling import Request, Token
from mlx_referee.worker.engines.transformers_completions.completer import TransformersCompleter
from mlx_referee.worker.engines.transformers_completions.library import load_model
from mlx_referee.worker.interface import Context

SHARPNESS = 2.0**24
"""Scores times this leave a sound sampler one choice, so its own randomness does not count."""


class Steering:
    """Adds each request's noise as a logits processor, and hands on its tokens as a streamer."""

    def __init__(self, requests: Sequence[Request], emit: Callable[[Token], None]) -> None:
        self._requests = requests
        self._emit = emit
        self._position = 0
        self._logits: Any = None

    def __call__(self, ids: Any, logits: Any) -> Any:
        self._logits = logits
        noise = [each.noise(self._position) * (each.temperature or 1) for each in self._requests]
        scores = logits + torch.from_numpy(np.stack(noise)).to(logits.device)
        return (scores - scores.max(dim=-1, keepdim=True).values) * SHARPNESS

    def put(self, ids: Any) -> None:
        if self._logits is None:  # the first call has the prompts
            return
        rows = zip(self._requests, ids.tolist(), self._logits.cpu().numpy(), strict=True)
        for index, (request, chosen, logits) in enumerate(rows):
            if self._position < request.max_tokens:
                self._emit(Token.from_logits(index, chosen, logits))
        self._position += 1

    def end(self) -> None:
        """Do nothing. A streamer needs this method, but the end is known from `generate` itself."""


class Transformers:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._thread = ThreadPoolExecutor(1)
        self._held: list[int] = []
        self._cache: Any = None

    def generate(self, requests: Sequence[Request]) -> Iterator[Token]:
        tokens: SimpleQueue[Token | None] = SimpleQueue()
        running = self._thread.submit(self._generate, requests, Steering(requests, tokens.put))
        running.add_done_callback(lambda _: tokens.put(None))
        yield from iter(tokens.get, None)
        running.result()

    def _generate(self, requests: Sequence[Request], steering: Steering) -> None:
        prompts = [request.tokens for request in requests]
        width = max(len(prompt) for prompt in prompts)
        padded = []
        mask = []
        for prompt in prompts:
            padding = [0] * (width - len(prompt))
            padded.append(padding + prompt)
            mask.append(padding + [1] * len(prompt))
        reuses_cache = len(prompts) == 1 and self._extends_held(prompts[0])
        output = self._model.generate(
            self._tensor(padded),
            attention_mask=self._tensor(mask),
            past_key_values=self._cache if reuses_cache else None,
            max_new_tokens=max(request.max_tokens for request in requests),
            do_sample=any(request.temperature for request in requests),
            logits_processor=LogitsProcessorList([steering]),
            streamer=steering,
            return_dict_in_generate=True,
        )
        self._held = output.sequences[0, :-1].tolist() if len(prompts) == 1 else []
        self._cache = output.past_key_values

    def _extends_held(self, prompt: list[int]) -> bool:
        """Say whether the prompt goes on from the tokens that the cache holds."""
        held = len(self._held)
        return 0 < held < len(prompt) and prompt[:held] == self._held

    def _tensor(self, rows: list[list[int]]) -> Any:
        return torch.tensor(rows, device=self._model.device)

    # Both sides' tokens are replayed through these three, on BASE in float32.

    def begin(self, tokens: list[int]) -> Any:
        self._held = []
        self._cache = None
        return self.step(tokens)

    def step(self, tokens: list[int]) -> Any:
        return self.step_all(tokens)[-1]

    def step_all(self, tokens: list[int]) -> Any:
        with torch.no_grad():
            output = self._model(self._tensor([tokens]), past_key_values=self._cache)
        self._cache = output.past_key_values
        return output.logits[0].float().cpu().numpy()


def load(weights: Path, context: Context) -> Transformers:
    loaded = load_model(weights, context, float32=context.float32 or not context.on_gpu)
    return Transformers(loaded.model)


def load_completer(
    weights: Path, context: Context, options: dict[str, Any]
) -> TransformersCompleter:
    return TransformersCompleter(weights, context, options)
