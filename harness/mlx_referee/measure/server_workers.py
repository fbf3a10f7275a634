"""Starts the worker that does a side's completions with a server."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from msgspec import structs

from mlx_referee.errors import Code, RunError, UsageError
from mlx_referee.formats.types import COMPARED_SIDES
from mlx_referee.measure.bench import Bench
from mlx_referee.measure.engine import Engine
from mlx_referee.storage.digests import known_sha256
from mlx_referee.storage.weights import weight_mounts

if TYPE_CHECKING:
    from mlx_referee.isolation.client import Worker

KEY_VARIABLE = "MLX_REFEREE_API_KEY"
_START_SECONDS = 120
_SPARE_CONTEXT = 64
"""A text may come to a few more tokens in a server's tokenizer than in ours."""


@contextmanager
def start_server_worker(bench: Bench, engine: Engine) -> Iterator["Worker"]:
    """The server itself is not started until a model is opened."""
    from mlx_referee.isolation.launcher import free_port  # scoring has no need of the sandboxes

    assert engine.server is not None
    launcher = bench.launcher.with_packages(engine.packages)
    read_only = [*weight_mounts(engine.weights), *engine.server_files]
    for folder in engine.option_folders:
        read_only += weight_mounts(folder)
    limits = bench.limits
    gguf = None
    if engine.server.api == "ollama" and not engine.is_at_a_url:
        gguf = (engine.weights / "model.gguf").resolve()
        room_gb = limits.scratch_gb + gguf.stat().st_size / 1e9  # for a hollow file of that size
        limits = structs.replace(limits, scratch_gb=room_gb)
    port = 0
    if engine.is_at_a_url:
        starting = launcher.client(limits, read_only)
    else:
        port = free_port()
        starting = launcher.server(limits, engine.code, read_only, port)
    with starting as worker:
        places: dict[str, object] = {
            "context": bench.max_tokens + _SPARE_CONTEXT,
            "device": launcher.settings.device,
            "port": port,
            "scratch": worker.scratch,
            "threads": launcher.threads,
        }
        if gguf:
            places["sha256"] = known_sha256(gguf)
        try:
            worker.call(
                "start",
                type(None),
                _START_SECONDS,
                server=engine.server,
                key=key_for(engine) if engine.is_at_a_url else "",
                places={name: str(value) for name, value in places.items()},
            )
        except RunError as error:
            raise error.blamed_on(Code.ENVIRONMENT_BROKEN) from None
        yield worker


def key_for(engine: Engine) -> str:
    """OPENAI_API_KEY is never read, since it would be sent to whatever server was named."""
    own = f"MLX_REFEREE_{COMPARED_SIDES[engine.side]}_API_KEY"
    variable = own if own in os.environ else KEY_VARIABLE
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{variable} holds a character that no key has. Copy the key again.")
    return key
