"""A worker's main loop: read a request from its own pipe, run it, and reply."""

import faulthandler
import importlib
import json
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from mlx_referee import protocol

MAX_TRACEBACK_CHARACTERS = 5000


def serve(requests: BinaryIO, replies: BinaryIO, role: str) -> None:
    """Each request names a method of the role's `Handler`. A generator sends several replies."""
    handler = importlib.import_module(f"mlx_referee.worker.{role}").Handler()
    while header := requests.read(protocol.HEADER.size):
        request = json.loads(requests.read(*protocol.HEADER.unpack(header)))
        nonce = request.pop("nonce")
        try:
            result = getattr(handler, request.pop("op"))(**request)
            for item in result if isinstance(result, Iterator) else [result]:
                replies.write(protocol.frame({"nonce": nonce, "result": item}))
                replies.flush()
        except Exception as error:  # noqa: BLE001 - whatever a submission raises is its result
            replies.write(protocol.frame({"nonce": nonce, **_describe(error)}))
            replies.flush()


def _describe(error: Exception) -> dict[str, Any]:
    if getattr(error, "kind", None) == protocol.ERROR_INVALID_LOGITS:
        return {"kind": protocol.ERROR_INVALID_LOGITS, "error": str(error)}
    report = traceback.TracebackException.from_exception(error)
    ours = (str(Path(__file__).parent), str(Path(importlib.__file__).parent), "<frozen")
    if theirs := [frame for frame in report.stack if not frame.filename.startswith(ours)]:
        report.stack[:] = theirs
    return {
        "kind": protocol.ERROR_CRASHED,
        "error": "".join(report.format())[-MAX_TRACEBACK_CHARACTERS:],
    }


if __name__ == "__main__":
    faulthandler.enable()
    reading, writing = (int(number) for number in os.environ["MLX_REFEREE_PIPE"].split(","))
    os.set_inheritable(reading, False)
    os.set_inheritable(writing, False)
    serve(os.fdopen(reading, "rb"), os.fdopen(writing, "wb"), sys.argv[1])
