"""mlx-lm as a `Completer`. It hands each request to the calls that a user would make."""

from collections.abc import Iterator, Mapping, Sequence
from inspect import signature
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_referee.completions import (
    ADAPTER,
    DRAFT_MODEL,
    CompletionRequest,
    Ending,
    EngineSetup,
    EngineTraits,
    Piece,
)
from mlx_referee.sampling import Floats, as_floats
from mlx_referee.worker.completer import READ_CHUNK_TOKENS
from mlx_referee.worker.engines.mlx_lm_completions import choosing
from mlx_referee.worker.engines.mlx_lm_completions.batches import Batch
from mlx_referee.worker.engines.mlx_lm_completions.command import run_command
from mlx_referee.worker.engines.mlx_lm_completions.library import find, load_model, require
from mlx_referee.worker.engines.mlx_lm_completions.options import with_options_as_fields
from mlx_referee.worker.engines.mlx_lm_completions.prefixes import Prefixes
from mlx_referee.worker.engines.mlx_lm_completions.streams import Streams
from mlx_referee.worker.interface import Context


class MlxLmCompleter:
    def __init__(self, weights: Path, context: Context, options: Mapping[str, Any]) -> None:
        self._weights = weights
        self._context = context
        self._scratch = context.scratch
        self._model, self._tokenizer = load_model(
            weights, context, float32=context.float32, adapter=options.get(ADAPTER)
        )
        self._drafter: Any = None
        self._end_tokens = set(self._tokenizer.eos_token_ids)
        self.set_up(EngineSetup())

    def traits(self) -> EngineTraits:
        named_weights: Any = tree_flatten(self._model.parameters())
        weights = [weight for _, weight in named_weights]
        floats = [weight for weight in weights if mx.issubdtype(weight.dtype, mx.floating)]
        largest = max(floats, key=lambda weight: weight.size)
        float_type = str(largest.dtype).removeprefix("mlx.core.")
        if self._context.float32 and not self._context.widens_weights:
            float_type = "float32"
        loop = find("generate_step", "generate", "utils")
        step = signature(loop).parameters.get("prefill_step_size") if loop else None
        return EngineTraits(
            float_type=float_type,
            prefill_step=step.default if step and isinstance(step.default, int) else None,
            sampler_order=(*choosing.PROCESSORS, *choosing.FILTERS),
            penalty_context=choosing.PENALTY_CONTEXT,
        )

    def set_up(self, setup: EngineSetup) -> None:
        self._setup = with_options_as_fields(setup)
        if DRAFT_MODEL in setup.options and self._drafter is None:
            folder = Path(setup.options[DRAFT_MODEL])
            self._drafter, _ = load_model(folder, self._context, float32=self._context.float32)
        self._prefixes = Prefixes(setup, self._scratch)

    def complete(self, requests: Sequence[CompletionRequest]) -> Iterator[Piece | Ending]:
        yield from self._complete(requests)
        if stream := find("generation_stream", "generate", "utils"):
            mx.synchronize(stream)  # the loop has begun one more step, which is no later request's

    def _complete(self, requests: Sequence[CompletionRequest]) -> Iterator[Piece | Ending]:
        setup = self._setup
        if setup.batched:
            self._set_end_tokens(requests[0])
            yield from Batch(
                self._model, self._tokenizer, setup, self._prefixes, requests
            ).complete()
            return
        streams = self._streams()
        for index, request in enumerate(requests):
            if setup.entry == "command":
                yield from run_command(self._weights, setup, index, request)
            else:
                self._set_end_tokens(request)
                yield from streams.complete(index, request)

    def plain_logits(self, tokens: Sequence[int], positions: Sequence[int]) -> Floats:
        logits = self._model(mx.array([list(tokens)]))[0]
        return as_floats(logits[mx.array(list(positions))].astype(mx.float32))

    def read_logits(self, tokens: Sequence[int], first: int) -> Iterator[Floats]:
        cache = require("make_prompt_cache", "models.cache")(self._model)
        fed = list(tokens[:-1])
        for start in range(0, len(fed), READ_CHUNK_TOKENS):
            logits = self._model(mx.array([fed[start : start + READ_CHUNK_TOKENS]]), cache=cache)
            yield from as_floats(logits[0].astype(mx.float32))[max(first - 1 - start, 0) :]

    def decode_logits(self, tokens: Sequence[int], first: int) -> Iterator[Floats]:
        script = tuple(tokens[first:])
        request = CompletionRequest(
            tokens=tuple(tokens[:first]), max_tokens=len(script), script=script
        )
        self._set_end_tokens(request)
        return self._streams().logprobs(request)

    def dequantise(self) -> None:
        """Quantised layers bypass the BLAS. A release that cannot unpack them is only slower."""
        if unpack := find("dequantize_model", "utils") or find("dequantize", "tuner.utils"):
            self._model = unpack(self._model)
            self._model.set_dtype(mx.float32)
            mx.eval(self._model.parameters())

    def _streams(self) -> Streams:
        drafter = self._drafter if DRAFT_MODEL in self._setup.options else None
        return Streams(self._model, self._tokenizer, self._setup, self._prefixes, drafter)

    def _set_end_tokens(self, request: CompletionRequest) -> None:
        self._tokenizer.eos_token_ids = set(self._end_tokens) if request.stops_at_end else set()
        for token in request.extra_end_tokens:
            self._tokenizer.add_eos_token(str(token))
