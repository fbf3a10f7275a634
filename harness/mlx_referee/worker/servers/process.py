"""Starts a server in this worker's sandbox, waits for its health, and keeps its log."""

import os
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from mlx_referee.serving import PYTHON, Server
from mlx_referee.worker.commands import with_commands
from mlx_referee.worker.servers.connection import Connection, ServerError

_POLL_SECONDS = 0.02
_DYING_SECONDS = 0.5
_LOG_LINES = 25
_LOG_CHARACTERS = 2500
_READ_BYTES = 4 << 20
"""A log may end in thousands of our own questions about its health."""


class ServerProcess:
    """It is never ended here. The sandbox ends it with the worker, and all that it has started."""

    def __init__(self, server: Server, connection: Connection, scratch: Path) -> None:
        self._server = server
        self._connection = connection
        self._scratch = scratch
        self._log = scratch / "server.log"
        self._environment = dict(os.environ)
        if server.command[0] == PYTHON:
            self._environment = with_commands(os.environ, scratch)
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        """Return once it is healthy."""
        try:
            with self._log.open("wb") as log:
                self._process = subprocess.Popen(
                    command,
                    cwd=self._server.folder or self._scratch,
                    env=self._environment | dict(environment),
                    stdout=log,
                    stderr=log,
                )
        except OSError as error:
            raise ServerError(f"could not be started: {error}.") from None
        seconds = self._server.start_seconds
        deadline = time.monotonic() + seconds
        while not self._connection.is_healthy(self._server.health, seconds):
            if not self.is_running:
                raise ServerError("ended before it was healthy.")
            if time.monotonic() > deadline:
                raise ServerError(
                    f"was not healthy after {seconds:g} s: {self._server.health} never gave"
                    " HTTP 200. An engine.toml can allow more, with start_seconds."
                )
            time.sleep(_POLL_SECONDS)

    def last_words(self) -> str:
        """Give the end of its log, and say how it ended if it has."""
        if self._process is None:
            return ""
        ending = []
        with suppress(subprocess.TimeoutExpired):
            code = self._process.wait(_DYING_SECONDS)
            ending.append(f"It died of signal {-code}." if code < 0 else f"It exited with {code}.")
        with self._log.open("rb") as log:
            log.seek(max(self._log.stat().st_size - _READ_BYTES, 0))
            text = log.read(_READ_BYTES).decode(errors="replace")
        said = [line for line in text.splitlines() if f"GET {self._server.health} " not in line]
        lines = "\n".join(said[-_LOG_LINES:])[-_LOG_CHARACTERS:].splitlines()
        heading = "The server's log ends:" if lines else "The server's log is empty."
        return "\n".join([heading, *lines, *ending])
