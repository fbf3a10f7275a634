"""The referee's end of a worker that does completions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

from mlx_referee.completions import (
    CompletionRequest,
    Declined,
    DeclinedError,
    Ending,
    EngineSetup,
    EngineTraits,
    Piece,
    PlainRow,
    TokenGrade,
)
from mlx_referee.errors import Code, RunError
from mlx_referee.formats.settings import Limits

if TYPE_CHECKING:
    from mlx_referee.isolation.client import Worker

_SPARE_TOKENS = 64
"""A reply that runs so far past its length is taken never to stop."""


@dataclass(frozen=True)
class Reply:
    """All that came of one request."""

    request: CompletionRequest
    pieces: Sequence[Piece]
    ending: Ending

    @property
    def tokens(self) -> tuple[int, ...]:
        return tuple(piece.token for piece in self.pieces)

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces) + self.ending.text


class CompletionsClient:
    """Each method raises RunError for a crash, and DeclinedError for what the engine lacks."""

    def __init__(self, worker: "Worker", limits: Limits) -> None:
        self.worker = worker
        self._limits = limits

    def open(
        self, name: str, weights: Path, *, float32: bool, options: Mapping[str, Any]
    ) -> EngineTraits:
        """Of the `options`, only those count that an engine takes as it loads."""
        arguments = {"name": name, "weights": str(weights), "float32": float32, "options": options}
        return self.worker.call("open", EngineTraits, self._limits.load_seconds, **arguments)

    def complete(
        self, name: str, setup: EngineSetup | None, requests: Sequence[CompletionRequest]
    ) -> list[Reply]:
        """With no `setup`, these follow the last requests, and may find them in the cache."""
        pieces: list[list[Piece]] = [[] for _ in requests]
        endings: dict[int, Ending] = {}
        events = self._stream("complete", Piece | Ending, name=name, setup=setup, requests=requests)
        for event in events:
            if event.request in endings or event.request not in range(len(requests)):
                raise RunError(Code.INVALID_TOKEN, "A token belongs to no open request.")
            if isinstance(event, Ending):
                endings[event.request] = event
                continue
            pieces[event.request].append(event)
            if len(pieces[event.request]) > requests[event.request].max_tokens + _SPARE_TOKENS:
                raise RunError(Code.INVALID_TOKEN, "A reply does not stop at its length.")
        if len(endings) < len(requests):
            raise RunError(Code.STOPPED_SHORT, "A request got no reply.")
        return [Reply(each, pieces[index], endings[index]) for index, each in enumerate(requests)]

    def plain_pass(
        self, name: str, tokens: Sequence[int], positions: Sequence[int], ids: Sequence[Any]
    ) -> list[PlainRow]:
        """Return a row for each position, with the log-probabilities of that position's `ids`."""
        arguments = {"name": name, "tokens": tokens, "positions": positions, "ids": ids}
        return list(self._stream("plain_pass", PlainRow, **arguments))

    def write_logits(self, name: str, tokens: Sequence[int], first: int, path: Path) -> None:
        """Have the worker write the logits that predict each token from `first` on."""
        arguments = {"name": name, "tokens": tokens, "first": first, "path": str(path)}
        list(self._stream("write_logits", TokenGrade, **arguments))

    def grade(
        self, name: str, setup: EngineSetup, tokens: Sequence[int], first: int, path: Path
    ) -> list[TokenGrade]:
        """Have it decode those tokens, and hold each to the logits that another wrote."""
        arguments = {"name": name, "tokens": tokens, "first": first, "path": str(path)}
        return list(self._stream("grade", TokenGrade, setup=setup, **arguments))

    def ask(self, op: str, kind: Any, **arguments: Any) -> Any:
        return self.worker.call(op, kind, self._limits.request_seconds, **arguments)

    def _stream(self, op: str, kind: Any, **arguments: Any) -> Iterator[Any]:
        deadline = monotonic() + self._limits.request_seconds
        self.worker.send(op, deadline, **arguments)
        declined = None
        while items := self.worker.receive(list[kind | Declined], deadline):
            for item in items:
                if isinstance(item, Declined):
                    declined = item
                else:
                    yield item
        if declined:
            raise DeclinedError(declined.reason, raised=declined.raised)
