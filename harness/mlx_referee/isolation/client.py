"""The referee's end of a worker's pipe. Every reply is bounded, matched and typed before use."""

import os
import shutil
import signal
from collections.abc import Container, Iterator, Mapping
from functools import cache
from pathlib import Path
from time import monotonic
from typing import Any, Generic, TypeVar

import msgspec

from mlx_referee import protocol
from mlx_referee.errors import Code, RunError
from mlx_referee.isolation.tree import ProcessTree

T = TypeVar("T")
_FULL_DISK_BYTES = 1 << 20
_QUOTED_BYTES = 4000
_DYING_SECONDS = 20
_CODES = {code.value: code for code in Code if code in protocol.ERRORS_IN_WORDS}
"""The only failure codes that a worker may name. Any other kind of error is a crash."""


class _Reply(msgspec.Struct, Generic[T], forbid_unknown_fields=True):
    nonce: str
    result: T | msgspec.UnsetType = msgspec.UNSET
    kind: str = ""
    error: str | None = None


@cache
def _decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(_Reply[kind])


def _nonces() -> Iterator[str]:
    """Drawn in bulk, since a system call for each would be on the path of every token."""
    while True:
        yield from os.urandom(8 * 512).hex(" ", 8).split()


class Worker:
    def __init__(
        self, tree: ProcessTree, scratch: Path, max_reply_bytes: int, aliases: Mapping[Path, str]
    ) -> None:
        """`aliases` shortens this machine's paths in a traceback to ones that its author knows."""
        self.tree = tree
        self.scratch = scratch
        self._max_reply_bytes = max_reply_bytes
        self._aliases = aliases
        self._buffer = bytearray()
        self._nonces = _nonces()
        self._nonce = ""
        self._op = ""

    def call(self, op: str, kind: type[T], seconds: float, **arguments: Any) -> T:
        """Send a request, and return its result, which must have the type `kind`."""
        deadline = monotonic() + seconds
        self.send(op, deadline, **arguments)
        return self.receive(kind, deadline)

    def send(self, op: str, deadline: float, **arguments: Any) -> str:
        """Send a request, and return its nonce."""
        self._nonce = next(self._nonces)
        self._op = op
        request = {"op": op, "nonce": self._nonce, **arguments}
        try:
            self.tree.write(protocol.frame(request), deadline)
        except (EOFError, RunError) as error:
            raise self._explain(error) from None
        return self._nonce

    def receive(self, kind: type[T], deadline: float) -> T:
        """Return the next result of the latest request."""
        _, result = self.receive_any(kind, deadline, (self._nonce,))
        return result

    def has_reply(self, deadline: float) -> bool:
        """Wait for a reply to begin, and say whether one did."""
        return bool(self._buffer) or self.tree.readable(deadline)

    def receive_any(self, kind: type[T], deadline: float, nonces: Container[str]) -> tuple[str, T]:
        """Return the nonce and the result of the next reply to one of several open requests."""
        try:
            body = self._next_body(deadline)
        except (EOFError, RunError) as error:
            raise self._explain(error) from None
        try:
            reply: _Reply[T] = _decoder(kind).decode(body)  # type: ignore[arg-type]
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise RunError(Code.PROTOCOL_VIOLATION, "A reply is malformed.") from None
        if reply.nonce not in nonces:
            raise RunError(Code.PROTOCOL_VIOLATION, "A reply does not belong to its request.")
        if reply.error is not None:
            raise self.failure(_CODES.get(reply.kind, Code.CRASHED), reply.error)
        if reply.result is msgspec.UNSET:
            raise RunError(Code.PROTOCOL_VIOLATION, "A reply is empty.")
        return reply.nonce, reply.result

    def _next_body(self, deadline: float) -> bytearray:
        buffer = self._buffer
        start = protocol.HEADER.size
        while len(buffer) < start:
            buffer += self.tree.read(deadline)
        (length,) = protocol.HEADER.unpack_from(buffer)
        if length > self._max_reply_bytes:
            raise RunError(Code.PROTOCOL_VIOLATION, "A reply is over the size limit.")
        end = start + length
        while len(buffer) < end:
            buffer += self.tree.read(deadline)
        body = buffer[start:end]
        del buffer[:end]
        return body

    def _explain(self, error: EOFError | RunError) -> RunError:
        """Make the error for a pipe that was closed, or for a wait that a cap or the time ended."""
        if isinstance(error, RunError):
            if error.code is Code.TIMEOUT:
                return self.failure(Code.TIMEOUT, f"No answer to {self._op}.")
            return error
        exit_code = self.tree.exit_code(seconds=_DYING_SECONDS)
        if exit_code is None:
            return RunError(Code.PROTOCOL_VIOLATION, "The worker closed its pipe.")
        if exit_code == 0:
            return self.failure(Code.STOPPED_SHORT, f"The worker exited during {self._op}.")
        ending = _describe_exit(exit_code)
        return self.failure(Code.CRASHED, f"The worker ended with {ending} during {self._op}.")

    def failure(self, code: Code, message: str) -> RunError:
        """Make the error for a fault, with the end of what the worker printed."""
        self.tree.enforce()  # a broken cap is the cause of whatever followed it
        if shutil.disk_usage(self.scratch).free < _FULL_DISK_BYTES:
            return RunError(Code.ENVIRONMENT_BROKEN, "The disk is full.")
        self.tree.exit_code(seconds=0)  # this collects the rest of its output
        printed = self.tree.output[-_QUOTED_BYTES:].decode(errors="replace").strip()
        if printed:
            message = f"It printed:\n{printed}\n\n{message}"
        return RunError(code, self.with_short_paths(message))

    def with_short_paths(self, text: str) -> str:
        for path, alias in self._aliases.items():
            text = text.replace(f"{path}/", alias)
        return text


def _describe_exit(exit_code: int) -> str:
    try:
        return signal.Signals(exit_code - 128).name
    except ValueError:
        return f"exit code {exit_code}"
