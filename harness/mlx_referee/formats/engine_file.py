"""engine.toml: how a server is built and started, and which API it has."""

from typing import Annotated

from msgspec import Meta

from mlx_referee.formats.types import Document
from mlx_referee.serving import ApiName

FILE_NAME = "engine.toml"

_CommandLine = Annotated[str, Meta(max_length=4000)]
_Variable = Annotated[
    str, Meta(pattern="^[A-Za-z_][A-Za-z0-9_]*=", max_length=4000, description="NAME=VALUE")
]
_UrlPath = Annotated[str, Meta(pattern="^/[!-~]{0,200}$", description="a path such as /health")]
_Patience = Annotated[float, Meta(gt=0, le=86_400)]


class EngineFile(Document, frozen=True, kw_only=True):
    """Each line of `build` is one command, which runs in a copy of the side, with no shell.

    `program` is a path within that copy, or a name on PATH, or `python`. A server must be healthy
    within `start_seconds`, and may not stay silent for `stall_seconds` over a short request.
    """

    SCHEMA = "engine"
    TYPED = True

    api: ApiName
    build: Annotated[tuple[_CommandLine, ...], Meta(max_length=32)] = ()
    program: _CommandLine = ""
    arguments: _CommandLine = ""
    environment: Annotated[tuple[_Variable, ...], Meta(max_length=64)] = ()
    health: _UrlPath = "/health"
    start_seconds: _Patience = 300.0
    stall_seconds: _Patience = 60.0
