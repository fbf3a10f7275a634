"""transformers as a `Completer`. It hands each request to the calls that a user would make."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from inspect import signature
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from transformers import AutoTokenizer

from mlx_referee.completions import (
    CompletionRequest,
    DeclinedError,
    Ending,
    EngineSetup,
    EngineTraits,
    Piece,
)
from mlx_referee.sampling import Floats, as_floats
from mlx_referee.worker.completer import READ_CHUNK_TOKENS
from mlx_referee.worker.engines.transformers_completions import choosing
from mlx_referee.worker.engines.transformers_completions.continuous import (
    ContinuousBatch,
    suits_continuous_batching,
)
from mlx_referee.worker.engines.transformers_completions.generating import GenerateCalls
from mlx_referee.worker.engines.transformers_completions.library import load_model
from mlx_referee.worker.engines.transformers_completions.live import SendPiece, as_they_come
from mlx_referee.worker.engines.transformers_completions.options import generate_options
from mlx_referee.worker.engines.transformers_completions.prefixes import HeldPrefixes
from mlx_referee.worker.engines.transformers_completions.prompts import encode_request
from mlx_referee.worker.engines.transformers_completions.scheduled import ScheduledBatch
from mlx_referee.worker.interface import Context

_LACKING = ("prefill_batch_size", "cache_entries", "cache_bytes", "max_kv_size")
_CACHES = ("past_key_values", "cache_params")
_NOT_TOGETHER = (
    ("draft_tokens", "prefill_step"),
    ("draft_tokens", "kv_bits"),
    ("prefix_cache", "kv_bits"),
)


class TransformersCompleter:
    def __init__(self, weights: Path, context: Context, options: Mapping[str, Any]) -> None:
        self._weights = weights
        self._context = context
        self._trust_remote_code = context.trust_remote_code
        self._model, self._end_tokens = load_model(
            weights, context, float32=context.float32, options=options
        )
        self._drafter: Any = None
        self.set_up(EngineSetup())

    @cached_property
    def _tokenizer(self) -> Any:
        """A reference needs none."""
        trust = self._trust_remote_code
        return AutoTokenizer.from_pretrained(self._weights, trust_remote_code=trust)

    def traits(self) -> EngineTraits:
        return EngineTraits(
            float_type=str(self._model.dtype).removeprefix("torch."),
            sampler_order=(*choosing.PROCESSORS, *choosing.WARPERS),
        )

    def set_up(self, setup: EngineSetup) -> None:
        self._setup = setup
        self._prefixes = HeldPrefixes(self._model)
        self._own_options = generate_options(setup, self._load_drafter)

    def _load_drafter(self, folder: str) -> Any:
        if self._drafter is None:
            context = self._context
            self._drafter = load_model(Path(folder), context, float32=context.float32).model
        return self._drafter

    def _calls(self, send: SendPiece | None = None) -> GenerateCalls:
        return GenerateCalls(
            self._model, self._tokenizer, self._setup, self._prefixes, self._own_options, send
        )

    def complete(self, requests: Sequence[CompletionRequest]) -> Iterator[Piece | Ending]:
        if self._setup.is_timed:
            return as_they_come(partial(self._complete, requests))
        return self._complete(requests)

    def _complete(
        self, requests: Sequence[CompletionRequest], send: SendPiece | None = None
    ) -> Iterator[Piece | Ending]:
        began = monotonic()
        setup = self._setup
        _decline_what_it_lacks(setup)
        rows = [
            encode_request(self._tokenizer, self._end_tokens, index, request)
            for index, request in enumerate(requests)
        ]
        calls = self._calls(send)
        if send and setup.batched and any(request.due_seconds for request in requests):
            yield from ScheduledBatch(self._model, setup, rows, send).complete(began)
        elif setup.batched and suits_continuous_batching(self._model, setup, rows):
            yield from ContinuousBatch(self._model, self._tokenizer, setup, rows).complete()
        elif setup.batched:
            size = setup.batch_size or len(rows)
            for start in range(0, len(rows), size):
                yield from calls.together(rows[start : start + size])
        else:
            for row in rows:
                yield from calls.alone(row)

    def plain_logits(self, tokens: Sequence[int], positions: Sequence[int]) -> Floats:
        model = self._model
        ids = torch.tensor([list(tokens)], device=model.device)
        wanted = torch.tensor(list(positions), device=model.device)
        with torch.no_grad():
            if "logits_to_keep" in signature(model.forward).parameters:
                logits = model(ids, use_cache=False, logits_to_keep=wanted).logits[0]
            else:
                logits = model(ids, use_cache=False).logits[0, wanted]
        return as_floats(logits.float().cpu().numpy())

    def read_logits(self, tokens: Sequence[int], first: int) -> Iterator[Floats]:
        fed = torch.tensor([list(tokens[:-1])], device=self._model.device)
        state: dict[str, Any] = {}
        for start in range(0, fed.shape[1], READ_CHUNK_TOKENS):
            with torch.no_grad():
                chunk = fed[:, start : start + READ_CHUNK_TOKENS]
                output = self._model(chunk, use_cache=True, **state)
            state = {name: output[name] for name in _CACHES if name in output}
            yield from output.logits[0, max(first - 1 - start, 0) :].float().cpu().numpy()

    def decode_logits(self, tokens: Sequence[int], first: int) -> Iterator[Floats]:
        script = tuple(tokens[first:])
        request = CompletionRequest(
            tokens=tuple(tokens[:first]), max_tokens=len(script), script=script, logprobs=True
        )
        return self._calls().logprobs(encode_request(self._tokenizer, self._end_tokens, 0, request))

    def dequantise(self) -> None:
        """PyTorch's quantised layers are left as they are."""


def _decline_what_it_lacks(setup: EngineSetup) -> None:
    given = setup.given()
    if setup.entry == "command":
        raise DeclinedError("it has no command that generates without a server")
    if setup.prefix_cache == "file":
        raise DeclinedError("it does not save a cache")
    for name in _LACKING:
        if name in given:
            raise DeclinedError(f"it has no {name}")
    for first, second in _NOT_TOGETHER:
        if first in given and second in given:
            raise DeclinedError(f"it does not take {first} with {second}")
