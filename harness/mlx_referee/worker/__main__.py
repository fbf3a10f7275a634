"""A worker's main loop: read a request from its own pipe, run it, and reply."""

import faulthandler
import importlib
import os
import sys
import threading
import traceback
from pathlib import Path
from types import GeneratorType
from typing import Any, BinaryIO

import msgspec

from mlx_referee import protocol

MAX_TRACEBACK_CHARACTERS = 5000


def serve(requests: BinaryIO, replies: BinaryIO, role: str) -> None:
    """Answer requests until the pipe closes.

    Each request names a method of the role's `Handler`. A generator sends several replies. A method
    that the handler lists as `concurrent` is answered from a thread, in any order.
    """
    handler = importlib.import_module(f"mlx_referee.worker.{role}").Handler()
    concurrent, writing = getattr(handler, "concurrent", {}), threading.Lock()

    def send(message: dict[str, Any]) -> None:
        with writing:
            replies.write(protocol.frame(message))
            replies.flush()

    def answer(request: dict[str, Any]) -> None:
        op, nonce = request.pop("op"), request.pop("nonce")
        try:
            result = getattr(handler, op)(**request)
            for item in result if type(result) is GeneratorType else (result,):
                send({"nonce": nonce, "result": item})
        except Exception as error:  # noqa: BLE001 - whatever a submission raises is its result
            send({"nonce": nonce, **_describe(error)})

    decode = msgspec.json.Decoder().decode
    while header := requests.read(protocol.HEADER.size):
        request = decode(requests.read(*protocol.HEADER.unpack(header)))
        if request["op"] in concurrent:
            concurrent[request["op"]].submit(answer, request)
        else:
            answer(request)


def _describe(error: Exception) -> dict[str, Any]:
    if (kind := getattr(error, "kind", None)) in protocol.ERRORS_IN_WORDS:
        return {"kind": kind, "error": str(error)}
    report = traceback.TracebackException.from_exception(error)
    ours = (str(Path(__file__).parent), str(Path(importlib.__file__).parent), "<frozen")
    if theirs := [frame for frame in report.stack if not frame.filename.startswith(ours)]:
        report.stack[:] = theirs
    text = "".join(report.format())[-MAX_TRACEBACK_CHARACTERS:]
    return {"kind": protocol.ERROR_CRASHED, "error": text.encode(errors="replace").decode()}


if __name__ == "__main__":
    faulthandler.enable()
    reading, writing = (int(number) for number in os.environ["MLX_REFEREE_PIPE"].split(","))
    os.set_inheritable(reading, False)
    os.set_inheritable(writing, False)
    serve(os.fdopen(reading, "rb"), os.fdopen(writing, "wb"), sys.argv[1])
