"""Sends tokens while `generate` runs. It returns only at the end, so it runs in another thread."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

import torch
from transformers import StoppingCriteria

from mlx_referee.completions import Ending, Piece
from mlx_referee.worker.engines.transformers_completions.prompts import EncodedRequest

_THREAD = ThreadPoolExecutor(1)
"""Always the same one, since PyTorch sets up its own threads anew for each."""

SendPiece = Callable[[Piece], None]


class TokenWatcher(StoppingCriteria):  # type: ignore[misc]
    """It stops nothing. Unlike a streamer, it sees every row of a batch."""

    def __init__(self, rows: Sequence[EncodedRequest], width: int, send: SendPiece) -> None:
        self._rows = rows
        self._width = width
        self._send = send
        self._seen = 0

    def __call__(self, input_ids: Any, scores: Any, **keywords: Any) -> Any:
        unseen = input_ids[:, self._width + self._seen :].tolist()
        for row, tokens in zip(self._rows, unseen, strict=True):
            for token in tokens[: max(row.request.max_tokens - self._seen, 0)]:
                self._send(Piece(row.index, token))
        self._seen += len(unseen[0])
        return torch.zeros(len(unseen), dtype=torch.bool, device=input_ids.device)


def as_they_come(
    complete: Callable[[SendPiece], Iterable[Piece | Ending]],
) -> Iterator[Piece | Ending]:
    """Yield what `complete` sends while it runs, and then the endings that it gives."""
    pieces: SimpleQueue[Piece | None] = SimpleQueue()
    running = _THREAD.submit(lambda: list(complete(pieces.put)))
    running.add_done_callback(lambda _: pieces.put(None))
    yield from iter(pieces.get, None)
    yield from (event for event in running.result() if isinstance(event, Ending))
