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
_HANDLERS = {
    "answers": "answers:AnswersHost",
    "backend": "backend:MachineProbe",
    "card": "card:CardProbe",
    "completions": "completions_host:CompletionsHost",
    "escapes": "escapes:EscapeProbe",
    "relay": "relay:DrafterRelay",
    "server": "servers.host:ServerHost",
    "submission": "submission:SubmissionHost",
    "tokenizer": "tokenizer:TokenizerHost",
    "toolchain": "toolchain:ToolchainProbe",
}


def handler_for(role: str) -> object:
    """Make the object whose methods answer a role's requests. Import only what that role needs."""
    module, _, name = _HANDLERS[role].partition(":")
    return getattr(importlib.import_module(f"mlx_referee.worker.{module}"), name)()


def serve(requests: BinaryIO, replies: int, handler: object) -> None:
    """Answer requests until the pipe closes.

    Each request names a method of the handler. A generator sends several replies. A method that the
    handler lists as `concurrent` is answered from a thread, in any order.
    """
    concurrent = getattr(handler, "concurrent", {})
    writing = threading.Lock()

    def send_alone(message: dict[str, Any]) -> None:
        unsent = protocol.frame(message)
        # It is on the clock at every token, so it has no buffer. A signal may cut a write short.
        while unsent:
            unsent = unsent[os.write(replies, unsent) :]

    def send_in_turn(message: dict[str, Any]) -> None:
        with writing:
            send_alone(message)

    send = send_in_turn if concurrent else send_alone

    def answer(request: dict[str, Any]) -> None:
        op = request.pop("op")
        nonce = request.pop("nonce")
        try:
            result = getattr(handler, op)(**request)
            if type(result) is GeneratorType:
                for item in result:
                    send({"nonce": nonce, "result": item})
            else:
                send({"nonce": nonce, "result": result})
        except Exception as error:  # noqa: BLE001 - whatever a submission raises is its result
            send({"nonce": nonce, **_describe(error)})

    decode = msgspec.json.Decoder().decode
    while header := requests.read(protocol.HEADER.size):
        (length,) = protocol.HEADER.unpack(header)
        request = decode(requests.read(length))
        if request["op"] in concurrent:
            concurrent[request["op"]].submit(answer, request)
        else:
            answer(request)


def _describe(error: Exception) -> dict[str, Any]:
    """Make a reply's error. A traceback leaves out the worker's own frames, if it has others."""
    kind = getattr(error, "kind", None)
    if kind in (*protocol.ERRORS_IN_WORDS, protocol.ERROR_IN_SERVER):
        return {"kind": kind, "error": str(error)}
    report = traceback.TracebackException.from_exception(error)
    own_code = (str(Path(__file__).parent), str(Path(importlib.__file__).parent), "<frozen")
    other_frames = [frame for frame in report.stack if not frame.filename.startswith(own_code)]
    if other_frames:
        report.stack[:] = other_frames
    text = "".join(report.format())[-MAX_TRACEBACK_CHARACTERS:]
    return {"kind": protocol.ERROR_CRASHED, "error": text.encode(errors="replace").decode()}


def main(role: str) -> None:
    faulthandler.enable()
    requests, replies = (int(number) for number in os.environ["MLX_REFEREE_PIPE"].split(","))
    os.set_inheritable(requests, False)
    os.set_inheritable(replies, False)
    serve(os.fdopen(requests, "rb"), replies, handler_for(role))


if __name__ == "__main__":
    main(role=sys.argv[1])
