"""Requests that are each due at a time of their own, through the manager of continuous batching."""

from collections import deque
from collections.abc import Iterator, Sequence
from time import monotonic
from typing import Any

import transformers

from mlx_referee.completions import DeclinedError, Ending, EngineSetup, Piece
from mlx_referee.worker.engines.transformers_completions.choosing import sampling_options
from mlx_referee.worker.engines.transformers_completions.continuous import (
    NO_END_TOKEN,
    batching_config,
    has_continuous_batching,
)
from mlx_referee.worker.engines.transformers_completions.live import SendPiece
from mlx_referee.worker.engines.transformers_completions.prompts import EncodedRequest

_AT_ONCE = 32
"""The cache has room for so many. It must not grow with the schedule, so later ones queue."""
_POLL_SECONDS = 0.05
_SETUP_FIELDS = {"batched", "is_timed"}
_REQUEST_FIELDS = {"tokens", "max_tokens", "sampling", "due_seconds"}


class ScheduledBatch:
    def __init__(
        self, model: Any, setup: EngineSetup, rows: Sequence[EncodedRequest], send: SendPiece
    ) -> None:
        _decline_what_it_cannot_schedule(model, setup, rows)
        self._rows = rows
        self._send = send
        self._unsent = deque(sorted(rows, key=lambda row: row.request.due_seconds))
        self._written: dict[int, int] = {}
        """How many tokens each open request has had."""
        sampling = sampling_options(rows[0].request.sampling)
        longest = max(rows, key=lambda row: len(row.prompt) + row.request.max_tokens)
        self._manager = model.init_continuous_batching(
            generation_config=transformers.GenerationConfig(eos_token_id=NO_END_TOKEN, **sampling),
            continuous_batching_config=batching_config(
                EngineSetup(batch_size=_AT_ONCE), [longest] * _AT_ONCE, with_logprobs=False
            ),
        )

    def complete(self, began: float) -> Iterator[Ending]:
        """Requests are due so long after `began`."""
        try:
            self._manager.start()
            while self._unsent or self._written:
                seconds_to_next = self._send_those_due(began)
                self._read_an_output(min(seconds_to_next, _POLL_SECONDS))
        finally:
            self._manager.stop(block=True)
            self._manager.destroy()
        for row in self._rows:
            yield Ending(request=row.index, reason="length")

    def _send_those_due(self, began: float) -> float:
        """Return how long there is then nothing to send."""
        while self._unsent:
            seconds_left = began + self._unsent[0].request.due_seconds - monotonic()
            if seconds_left > 0:
                return seconds_left
            row = self._unsent.popleft()
            self._written[row.index] = 0
            self._manager.add_request(
                row.prompt,
                request_id=str(row.index),
                max_new_tokens=row.request.max_tokens,
                eos_token_id=NO_END_TOKEN,
                streaming=True,
            )
        return _POLL_SECONDS

    def _read_an_output(self, seconds: float) -> None:
        is_running = self._manager.is_running()
        output = self._manager.get_result(timeout=seconds)
        if output is None:
            if not is_running:
                raise RuntimeError("The loop of continuous batching has ended too soon.")
            return
        if output.error:
            raise RuntimeError(f"Continuous batching failed: {output.error}")
        index = int(output.request_id)
        for token in output.generated_tokens[self._written[index] :]:
            self._send(Piece(index, token))
            self._written[index] += 1
        if output.is_finished():
            del self._written[index]


def _decline_what_it_cannot_schedule(
    model: Any, setup: EngineSetup, rows: Sequence[EncodedRequest]
) -> None:
    if not has_continuous_batching(model):
        raise DeclinedError("it has no continuous batching for this model")
    sampling = rows[0].request.sampling
    is_plain = all(
        row.request.given().keys() <= _REQUEST_FIELDS and row.request.sampling == sampling
        for row in rows
    )
    if not is_plain or setup.given().keys() - _SETUP_FIELDS:
        raise DeclinedError("its continuous batching does not take these settings")
