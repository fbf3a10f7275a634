"""Requests that join and leave, through the manager of continuous batching.

Its loop has a thread of its own. Requests are sent and cancelled from a hook on the model, which
runs in that thread, so that each step has the same requests every time.
"""

import time
from collections.abc import Iterator, Sequence
from threading import Lock
from typing import Any

import transformers

from mlx_referee.completions import Ending, EngineSetup, Piece
from mlx_referee.worker.completer import finite
from mlx_referee.worker.engines.transformers_completions import replies
from mlx_referee.worker.engines.transformers_completions.library import has_only_attention
from mlx_referee.worker.engines.transformers_completions.prompts import EncodedRequest
from mlx_referee.worker.engines.transformers_completions.streaming import streamed

_PAGE_TOKENS = 16
"""Small, so that short requests span several pages."""
_BATCH_TOKENS = 512
_POLL_SECONDS = 0.005
NO_END_TOKEN = -1
_SETUP_FIELDS = {"batched", "batch_size", "prefill_step"}
_NEEDING_GENERATE = {"sampling", "script", "stop_strings"}


def suits_continuous_batching(
    model: Any, setup: EngineSetup, rows: Sequence[EncodedRequest]
) -> bool:
    """Say whether the rows come and go, and ask for nothing that only `generate` has."""
    requests = [row.request for row in rows]
    if not (setup.batch_size or any(each.joins_after or each.leaves_after for each in requests)):
        return False
    if setup.given().keys() - _SETUP_FIELDS:
        return False
    if any(each.given().keys() & _NEEDING_GENERATE for each in requests):
        return False
    return has_continuous_batching(model)


def has_continuous_batching(model: Any) -> bool:
    has_pages = hasattr(getattr(transformers, "ContinuousBatchingConfig", None), "page_size")
    return has_pages and model.is_backend_compatible() and has_only_attention(model)


class ContinuousBatch:
    def __init__(
        self, model: Any, tokenizer: Any, setup: EngineSetup, rows: Sequence[EncodedRequest]
    ) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._rows = rows
        self._manager = model.init_continuous_batching(
            generation_config=transformers.GenerationConfig(eos_token_id=NO_END_TOKEN),
            continuous_batching_config=batching_config(setup, rows, with_logprobs=True),
        )
        self._lock = Lock()
        self._steps = 0
        self._unsent = sorted(rows, key=lambda row: row.request.joins_after)
        self._open: dict[str, EncodedRequest] = {}
        self._outputs: dict[str, Any] = {}

    def complete(self) -> Iterator[Piece | Ending]:
        hook = self._model.register_forward_pre_hook(self._before_a_step)
        try:
            self._send_those_due()
            self._manager.start()
            self._wait_for_all()
        finally:
            self._manager.stop(block=True)
            self._manager.destroy()
            hook.remove()
        for row in self._rows:
            yield from self._reply(row)

    def _wait_for_all(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            is_running = self._manager.is_running()
            with self._lock:
                self._read_outputs()
                if not (self._open or self._unsent):
                    return
                if not is_running:
                    raise RuntimeError("The loop of continuous batching has ended too soon.")
                if not self._open:  # an idle loop takes no steps
                    self._steps = self._unsent[0].request.joins_after
                    self._send(self._unsent.pop(0))

    def _before_a_step(self, *_: Any) -> None:
        """This step's requests are chosen already, so what is done here holds from the next."""
        if self._manager.batch_processor is None:  # it is only finding the cache's shape
            return
        with self._lock:
            self._steps += 1
            self._read_outputs()
            self._cancel_those_due()
            self._send_those_due()

    def _send_those_due(self) -> None:
        while self._unsent and self._unsent[0].request.joins_after <= self._steps:
            self._send(self._unsent.pop(0))

    def _send(self, row: EncodedRequest) -> None:
        self._open[str(row.index)] = row
        self._manager.add_request(
            row.prompt,
            request_id=str(row.index),
            max_new_tokens=row.request.max_tokens,
            eos_token_id=row.end_tokens or NO_END_TOKEN,
            streaming=True,
        )

    def _cancel_those_due(self) -> None:
        for name, row in list(self._open.items()):
            length = row.request.leaves_after
            output = self._outputs.get(name)
            if length and output and len(output.generated_tokens) >= length:
                self._manager.cancel_request(name)
                del self._open[name]

    def _read_outputs(self) -> None:
        while output := self._manager.get_result(timeout=0):
            self._outputs[output.request_id] = output
            if output.error:
                raise RuntimeError(f"Continuous batching failed: {output.error}")
            if output.is_finished():
                self._open.pop(output.request_id, None)

    def _reply(self, row: EncodedRequest) -> Iterator[Piece | Ending]:
        output = self._outputs[str(row.index)]
        tokens = output.generated_tokens
        if len(tokens) - 1 == row.request.leaves_after:  # a step had begun when it was cancelled
            tokens = tokens[:-1]
        transcript = streamed(self._tokenizer, row.end_tokens, tokens)
        transcript = replies.readable(self._tokenizer, row, transcript)
        logprobs = finite(output.logprobs).tolist()
        for position, token in enumerate(tokens):
            logprob = logprobs[position] if row.request.logprobs else None
            yield Piece(row.index, token, transcript.texts[position], logprob)
        yield replies.make_ending(self._tokenizer, row, transcript)


def batching_config(
    setup: EngineSetup, rows: Sequence[EncodedRequest], *, with_logprobs: bool
) -> Any:
    """Left to itself, it would fill the machine's memory with its cache."""
    lengths = [len(row.prompt) + row.request.max_tokens for row in rows]
    return transformers.ContinuousBatchingConfig(
        page_size=_PAGE_TOKENS,
        num_blocks=sum(length // _PAGE_TOKENS + 2 for length in lengths) * 2,
        max_batch_tokens=setup.prefill_step or _BATCH_TOKENS,
        max_requests_per_batch=setup.batch_size,
        return_logprobs=with_logprobs,
        use_async_batching=False,
        use_cuda_graph=False,
    )
