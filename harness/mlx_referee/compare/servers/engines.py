"""Reads which server an engine is, and refuses what that server cannot be given."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from mlx_referee import serving
from mlx_referee.compare.side_options import OptionValues, refuse_unknown
from mlx_referee.errors import DocumentError, UsageError
from mlx_referee.formats.documents import read_document
from mlx_referee.formats.engine_file import FILE_NAME, EngineFile
from mlx_referee.storage.bundled import PACKAGE

SERVERS: tuple[str, ...] = get_args(serving.ApiName)
_SET_BY_US = ("host", "port", serving.SERVED_NAME)
_OLLAMA_OPTIONS = (
    *serving.OLLAMA_VARIABLES,
    *serving.OLLAMA_REQUEST_OPTIONS,
    serving.OLLAMA_TEMPLATE,
)
_SHELL_OPERATORS = {"&&", "||", "|", ";", ">"}
_SECRETS = ("key", "api_key", "api_key_file", "hf_token", "token", "authorization")


@dataclass(frozen=True)
class ServerEngine:
    """`folder` is that of the user's own engine.toml."""

    name: str
    file: EngineFile
    folder: Path | None = None

    @property
    def needs_a_gguf(self) -> bool:
        return self.file.api in ("llama-server", "ollama")


def shipped_server(name: str) -> ServerEngine:
    path = PACKAGE / f"templates/engines/{name}.toml"
    return ServerEngine(name, read_document(EngineFile, path))


def own_server(given: str, folder: Path) -> ServerEngine:
    path = folder / FILE_NAME
    file = read_document(EngineFile, path)
    _shell_words(file.arguments, "arguments", path)
    for line in file.build:
        words = _shell_words(line, "build", path)
        if not words or _SHELL_OPERATORS.intersection(words):
            fault = "build: each line is one command, with no shell. Split it, or call a script."
            raise DocumentError(path, fault)
    if file.program and not any("{port}" in each for each in (file.arguments, *file.environment)):
        fault = "arguments: has no {port}. Tell the server where to listen, as in --port {port}."
        raise DocumentError(path, fault)
    return ServerEngine(given, file, folder)


def _shell_words(line: str, key: str, path: Path) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError as error:
        raise DocumentError(path, f"{key}: {error}. Write it as for a shell.") from None


def server_of_program(program: Path) -> ServerEngine:
    return shipped_server("ollama" if "ollama" in program.name.lower() else "llama-server")


def refuse_options(engine: ServerEngine, options: OptionValues, side: str, is_url: bool) -> None:
    """A flag that the server lacks is left for the server to refuse."""
    if options.keys() & _SECRETS:
        raise UsageError(
            "An option is shown in the report, so it cannot be a key. Give a running server's key"
            " in MLX_REFEREE_API_KEY."
        )
    if not is_url and (ours := options.keys() & _SET_BY_US):
        raise UsageError(f"{side}: the referee gives a server its {min(ours)}. Leave that out.")
    if engine.file.api == "ollama":
        of_a_url = (serving.SERVED_NAME, *serving.OLLAMA_REQUEST_OPTIONS)
        refuse_unknown(options, of_a_url if is_url else _OLLAMA_OPTIONS, f"{side}'s ollama")
