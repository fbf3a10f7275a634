"""The role that does a comparison's completions with a server. It answers as an engine would."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import psutil

from mlx_referee.completions import (
    TIMED_MODEL,
    CompletionRequest,
    DeclinedError,
    EngineSetup,
    EngineTraits,
)
from mlx_referee.serving import STREAMS, ApiName, Server
from mlx_referee.worker.servers.api import Api
from mlx_referee.worker.servers.completer import Event, ServerCompleter
from mlx_referee.worker.servers.connection import Connection, RefusalError, ServerError, StallError
from mlx_referee.worker.servers.llama import LlamaApi
from mlx_referee.worker.servers.ollama import OllamaApi
from mlx_referee.worker.servers.openai import OpenAiApi
from mlx_referee.worker.servers.process import ServerProcess
from mlx_referee.worker.servers.vocabulary import Vocabulary

_APIS: dict[ApiName, type[Api]] = {
    "llama-server": LlamaApi,
    "mlx-lm-server": OpenAiApi,
    "ollama": OllamaApi,
    "openai": OpenAiApi,
}
_MOST_STALLS = 2
_EVENTS_A_REPLY = 4
"""With all their best tokens, so many stay within a reply's size limit."""


class ServerHost:
    # Set by `start`:
    _server: Server
    _connection: Connection
    _places: dict[str, str]
    _stalls: list[StallError]
    _process: ServerProcess | None
    # Set by `open`:
    _weights: Path
    _api: Api
    _completer: ServerCompleter

    def start(self, server: Any, key: str, places: dict[str, str]) -> None:
        """The key comes over the pipe, since other users can read a command line."""
        self._server = msgspec.convert(server, Server)
        self._connection = Connection(self._server.url or f"http://127.0.0.1:{places['port']}", key)
        total_context = str(STREAMS * int(places["context"]))
        self._places = places | {"streams": str(STREAMS), "total_context": total_context}
        self._stalls = []
        self._process = None
        if self._server.url:
            os.environ.update(self._server.environment)
        else:
            self._process = ServerProcess(self._server, self._connection, Path(places["scratch"]))

    def open(self, name: str, weights: str, float32: bool, options: dict[str, Any]) -> EngineTraits:
        """A server has one model, and computes as it would for a user."""
        folder = Path(weights)
        self._weights = min(folder.glob("model*.gguf"), default=folder)
        self._places["model"] = str(self._weights)
        self._api = _APIS[self._server.api](
            server=self._server,
            connection=self._connection,
            vocabulary=Vocabulary(folder),
            options=options,
        )
        self._completer = ServerCompleter(self._api)
        with self._explaining():
            self._get_ready()
        return EngineTraits(float_type="")

    def load(self, weights: str, options: dict[str, Any]) -> None:
        self.open(TIMED_MODEL, weights, float32=False, options=options)

    def complete(self, name: str, setup: Any, requests: Any) -> Iterator[list[Any]]:
        """Send pieces and endings, or that it is declined. With no `setup`, the last one holds."""
        try:
            with self._explaining():
                if name != TIMED_MODEL and self._process and not self._process.is_running:
                    self._get_ready()  # the check in which it died has reported that
                if setup is not None:
                    self._completer.set_up(msgspec.convert(setup, EngineSetup))
                asked = msgspec.convert(requests, list[CompletionRequest])
                for events in self._events(asked, is_a_check=name != TIMED_MODEL):
                    for start in range(0, len(events), _EVENTS_A_REPLY):
                        yield events[start : start + _EVENTS_A_REPLY]
        except DeclinedError as error:
            yield [error.declined]
        yield []

    def seed(self, seed: int) -> None:
        self._completer.seed = seed % 2**30

    def count_memory(self, goes_on: bool) -> dict[str, int]:
        resident = 0
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                resident += process.memory_info().rss
        return {"resident": resident}

    def fuse_kernels(self, fuses: bool) -> None:
        """Only the server has a say in that."""

    def _events(self, requests: list[CompletionRequest], is_a_check: bool) -> Iterator[list[Event]]:
        """A server that hangs would otherwise cost a whole wait for every further case."""
        if len(self._stalls) >= _MOST_STALLS:
            raise self._stalls[-1]
        try:
            yield from self._completer.complete(requests)
        except StallError as error:
            self._stalls.append(error)
            raise
        except RefusalError as error:
            # It may lack tools or a template, or limit the range of a setting.
            if any(each.messages or (is_a_check and each.sampling.given()) for each in requests):
                raise DeclinedError(f"it {error}") from None
            raise

    def _get_ready(self) -> None:
        if self._process:
            command = [*map(self._filled, self._server.command), *self._api.flags()]
            environment = {name: self._filled(value) for name, value in self._server.environment}
            self._process.start(command, environment | self._api.variables())
        self._api.prepare(self._weights, self._places)

    def _filled(self, text: str) -> str:
        return re.sub(r"\{(\w+)\}", lambda found: self._places.get(found[1], found[0]), text)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except ServerError as error:
            last_words = self._process.last_words() if self._process else ""
            raise ServerError(f"{last_words}\n\nThe server {error}".strip()) from None
