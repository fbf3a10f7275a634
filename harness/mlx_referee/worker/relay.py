"""The role that starts a drafter's server, and carries the referee's requests to it.

It shares the drafter's sandbox, so the referee checks each reply and keeps the time itself.
"""

import json
import os
import select
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from mlx_referee.worker.commands import with_commands

HOST = "127.0.0.1"
MAX_BODY_BYTES = 1 << 20
_LARGEST_ID = 2**62
_THREADS = 512


class DrafterRelay:
    def __init__(self) -> None:
        self.concurrent = {"draft": ThreadPoolExecutor(_THREADS)}
        self._idle: list[HTTPConnection] = []

    def prepare(self, code: str, scratch: str, port: int, model: str) -> None:
        subprocess.run(["bash", "-c", ":"], check=True)
        self._code = code
        self._port = port
        self._env = with_commands(os.environ, Path(scratch))
        self._env |= {"HOST": HOST, "PORT": str(port), "MODEL_NAME": model}

    def start(self) -> int | None:
        """Start serve.sh. Return None once the server is healthy, or the script's code if it fails.

        The script may also leave a daemon, and end with 0.
        """
        self._server = subprocess.Popen(["bash", "serve.sh"], cwd=self._code, env=self._env)
        while True:
            if exit_code := self._server.poll():
                return exit_code
            if self._is_healthy():
                return None
            time.sleep(0.05)

    def _is_healthy(self) -> bool:
        with closing(HTTPConnection(HOST, self._port, timeout=30)) as connection:
            try:
                connection.request("GET", "/health")
                return connection.getresponse().status == 200
            except (OSError, HTTPException):
                return False

    def draft(self, body: str, seconds: float, retries: int, most: int) -> list[int] | str:
        """Return the draft, or in a word why there is none."""
        for _ in range(1 + retries):
            try:
                status, content = self._post(body.encode(), seconds)
            except TimeoutError:
                return "timeout"
            except (OSError, HTTPException):
                continue
            if status != 200:
                return "status"
            return _parse(content, most)
        return "transport"

    def _post(self, body: bytes, seconds: float) -> tuple[int, bytes]:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = HTTPConnection(HOST, self._port, timeout=seconds)
        try:
            if connection.sock and _is_readable(connection.sock):
                connection.close()  # the server ended it while it was idle, which is no fault
            connection.request("POST", "/draft", body, {"Content-Type": "application/json"})
            if quick_ack := getattr(socket, "TCP_QUICKACK", None):
                # Or a server that writes headers and body apart waits 40 ms in every reply.
                connection.sock.setsockopt(socket.IPPROTO_TCP, quick_ack, 1)
            response = connection.getresponse()
            content = response.read(MAX_BODY_BYTES)
        except BaseException:
            connection.close()
            raise
        if not response.isclosed():
            connection.close()
        self._idle.append(connection)
        return response.status, content


def _is_readable(connected: socket.socket) -> bool:
    readable, _, _ = select.select([connected], [], [], 0)
    return bool(readable)


def _parse(content: bytes, most: int) -> list[int] | str:
    try:
        draft: Any = json.loads(content)["draft"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return "malformed"
    if type(draft) is not list or len(draft) > most:
        return "malformed"
    if not all(type(token) is int and token >= 0 for token in draft):
        return "malformed"
    return [min(token, _LARGEST_ID) for token in draft]
