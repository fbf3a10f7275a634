"""mlx-lm as a `Completer`. It hands each request to the calls that a user would make."""

from collections.abc import Iterator, Sequence
from inspect import signature
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_referee.completions import CompletionRequest, Ending, EngineSetup, EngineTraits, Piece
from mlx_referee.sampling import Floats, as_floats
from mlx_referee.worker.engines.mlx_lm_completions import choosing
from mlx_referee.worker.engines.mlx_lm_completions.batches import Batch
from mlx_referee.worker.engines.mlx_lm_completions.command import run_command
from mlx_referee.worker.engines.mlx_lm_completions.library import find, load_model
from mlx_referee.worker.engines.mlx_lm_completions.prefixes import Prefixes
from mlx_referee.worker.engines.mlx_lm_completions.streams import Streams
from mlx_referee.worker.interface import Context


class MlxLmCompleter:
    def __init__(self, weights: Path, context: Context) -> None:
        self._weights = weights
        self._scratch = context.scratch
        self._model, self._tokenizer = load_model(
            weights, float32=context.float32, trust_remote_code=context.trust_remote_code
        )
        self._end_tokens = set(self._tokenizer.eos_token_ids)
        self.set_up(EngineSetup())

    def traits(self) -> EngineTraits:
        named_weights: Any = tree_flatten(self._model.parameters())
        weights = [weight for _, weight in named_weights]
        floats = [weight for weight in weights if mx.issubdtype(weight.dtype, mx.floating)]
        largest = max(floats, key=lambda weight: weight.size)
        loop = find("generate_step", "generate", "utils")
        step = signature(loop).parameters.get("prefill_step_size") if loop else None
        return EngineTraits(
            float_type=str(largest.dtype).removeprefix("mlx.core."),
            prefill_step=step.default if step and isinstance(step.default, int) else None,
            sampler_order=(*choosing.PROCESSORS, *choosing.FILTERS),
            penalty_context=choosing.PENALTY_CONTEXT,
        )

    def set_up(self, setup: EngineSetup) -> None:
        self._setup = setup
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
        streams = Streams(self._model, self._tokenizer, setup, self._prefixes)
        for index, request in enumerate(requests):
            if setup.entry == "command":
                yield from run_command(self._weights, setup, index, request)
            else:
                self._set_end_tokens(request)
                yield from streams.complete(index, request)

    def plain_logits(self, tokens: Sequence[int], positions: Sequence[int]) -> Floats:
        logits = self._model(mx.array([list(tokens)]))[0]
        return as_floats(logits[mx.array(list(positions))].astype(mx.float32))

    def _set_end_tokens(self, request: CompletionRequest) -> None:
        self._tokenizer.eos_token_ids = set(self._end_tokens) if request.stops_at_end else set()
        for token in request.extra_end_tokens:
            self._tokenizer.add_eos_token(str(token))
