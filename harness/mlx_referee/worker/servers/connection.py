"""Sends requests to one address, and bounds whatever comes back.

http.client reads no proxy settings and follows no redirect, so no other address is ever reached.
"""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from time import monotonic
from typing import Any
from urllib.parse import urlsplit

import msgspec

from mlx_referee import protocol

MAX_REPLY_BYTES = 64 << 20
_QUOTED_BYTES = 300
_ERROR_BYTES = 1 << 16
_ADVICE = {
    401: "Give its key in MLX_REFEREE_API_KEY.",
    403: "Give its key in MLX_REFEREE_API_KEY.",
    429: "It limits the rate of requests. Lift that limit, or name a server that is yours alone.",
}
_REDIRECTED = "No redirect is followed. Name the address that it leads to."
_REFUSALS = (400, 422)


class ServerError(Exception):
    """What a server did wrong, as the rest of a sentence that begins with "The server"."""

    kind = protocol.ERROR_IN_SERVER


class RefusalError(ServerError):
    """It does not take some part of a request."""


class StallError(ServerError):
    """It has stopped answering."""


class Connection:
    def __init__(self, url: str, key: str) -> None:
        self._address = urlsplit(url)
        self._headers = {"Content-Type": "application/json"}
        if key:
            self._headers["Authorization"] = f"Bearer {key}"
        self._key = key

    def ask(self, path: str, body: object, seconds: float) -> Any:
        """Return the JSON of a whole reply. With no `body`, this is a GET."""
        with self._open(path, body, seconds) as response:
            return self._decode(b"".join(_lines(response, seconds)))

    def is_healthy(self, path: str, seconds: float) -> bool:
        try:
            with self._open(path, None, seconds):
                return True
        except ServerError:
            return False

    def stream(self, path: str, body: object, seconds: float) -> Iterator[Any]:
        """Yield the JSON of each server-sent event, or of each line."""
        with self._open(path, body, seconds) as response:
            heard_at = monotonic()
            for line in _lines(response, None):
                data = line.removeprefix(b"data:").strip()
                if data == b"[DONE]":
                    return
                if data and not data.startswith((b":", b"event:", b"id:", b"retry:")):
                    yield self._decode(data)
                    heard_at = monotonic()
                elif monotonic() - heard_at > seconds:  # it sends only signs of life
                    raise TimeoutError

    @contextmanager
    def _open(self, path: str, body: object, seconds: float) -> Iterator[HTTPResponse]:
        address = self._address
        kind = HTTPSConnection if address.scheme == "https" else HTTPConnection
        content = None if body is None else msgspec.json.encode(body)
        method = "POST" if content else "GET"
        try:
            with closing(kind(address.netloc, timeout=seconds)) as connection:
                connection.request(method, address.path + path, content, self._headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        raise self._status_error(response, path)
                    yield response
        except TimeoutError:
            raise StallError(f"stalled: it sent nothing of use for {seconds:.0f} s.") from None
        except ConnectionRefusedError:
            raise ServerError("refused the connection. See that it is running.") from None
        except (OSError, HTTPException) as error:
            cause = self._quoted(f"{type(error).__name__}: {error}".encode())
            raise ServerError(f"gave no whole reply to {path} ({cause}).") from None

    def _status_error(self, response: HTTPResponse, path: str) -> ServerError:
        status = response.status
        said = self._quoted(response.read(_ERROR_BYTES))
        advice = _REDIRECTED if 300 <= status < 400 else _ADVICE.get(status, "")
        kind = RefusalError if status in _REFUSALS else ServerError
        return kind(f"answered {path} with HTTP {status}: {said!r}. {advice}".strip())

    def _decode(self, data: bytes) -> Any:
        try:
            # A token may end within a character, and some servers send its bytes as they are.
            value = msgspec.json.decode(data.decode(errors="replace"), type=dict)
        except (msgspec.DecodeError, RecursionError):
            raise ServerError(f"sent malformed data: {self._quoted(data)!r}.") from None
        if error := value.get("error"):
            raise ServerError(f"sent an error: {self._quoted(msgspec.json.encode(error))!r}.")
        return value

    def _quoted(self, data: bytes) -> str:
        if self._key:  # it may say back what it was sent, with JSON's escapes too
            spellings = [rf"(?:\\*{re.escape(each)}|\\u00{ord(each):02x})" for each in self._key]
            data = re.sub("".join(spellings).encode(), b"[the key]", data, flags=re.IGNORECASE)
        return data[:_QUOTED_BYTES].decode(errors="replace").strip()


def _lines(response: HTTPResponse, seconds: float | None) -> Iterator[bytes]:
    """Yield each line as soon as it is whole. `seconds` limits all of them together."""
    began = monotonic()
    room = MAX_REPLY_BYTES
    while line := response.readline(room):
        room -= len(line)
        if room <= 0:
            raise ServerError(f"sent endless data: over {MAX_REPLY_BYTES >> 20} MiB in one reply.")
        if seconds is not None and monotonic() - began > seconds:
            raise TimeoutError
        yield line
