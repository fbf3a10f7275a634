"""The wire format between the referee and a worker: JSON objects, each after its length.

A request is `{"op", "nonce", ...}`. Every reply repeats the nonce, so a worker cannot answer a
request that it has not read. A reply holds `result`, or `error` with its `kind`. Logits
do not go through the pipe: they lie in shared memory, and the reply gives their type and number.
"""

import struct
from typing import Any, NamedTuple

import msgspec

HEADER = struct.Struct(">I")
MAX_REPLY_BYTES = 1 << 16
"""The limit on a reply from a worker that runs submission code."""
MAX_MESSAGE_BYTES = 1 << 28
"""The limit on any other message."""

MAX_VOCABULARY = 1 << 21
LOGITS_BYTES = 4 * MAX_VOCABULARY
"""The size of the shared memory in which a worker leaves each reply's logits."""

ERROR_CRASHED = "crashed"
ERROR_IN_SERVER = "in_server"
"""A server's fault. It counts as a crash, but its message says it all."""
ERROR_INVALID_LOGITS = "invalid_logits"
ERROR_INVALID_TOKEN = "invalid_token"
ERRORS_IN_WORDS = (ERROR_INVALID_LOGITS, ERROR_INVALID_TOKEN)
"""The kinds that have a failure code of their own name, and come with no traceback."""

COUNTERS = (
    "expert_bytes_read",
    "expert_read_seconds",
    "expert_cache_hits",
    "expert_cache_misses",
    "expert_cache_evictions",
)
"""The counters that a runtime may report. Other names are dropped: a name can carry a secret."""

_encode = msgspec.json.Encoder().encode


def frame(message: dict[str, Any]) -> bytes:
    body = _encode(message)
    return HEADER.pack(len(body)) + body


class Span(NamedTuple):
    """A part of a step, and the seconds at which it began and ended."""

    name: str
    began: float
    ended: float
