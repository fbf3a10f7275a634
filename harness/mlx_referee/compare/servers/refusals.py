"""Refuses, before any work, what cannot go with a side that is a server, or with a GGUF file."""

from collections.abc import Sequence
from pathlib import Path

from mlx_referee.compare.environments import Recipe
from mlx_referee.compare.named_models import NamedModel
from mlx_referee.compare.options import CompareOptions
from mlx_referee.compare.servers.engines import ServerEngine, refuse_options
from mlx_referee.compare.sides import Url
from mlx_referee.errors import UsageError
from mlx_referee.formats.types import COMPARED_SIDES


def refuse_for_servers(options: CompareOptions, base: Recipe, head: Recipe) -> None:
    if not any(isinstance(side.engine, ServerEngine) for side in (base, head)):
        return
    for side, values in ((base, options.base_options), (head, options.head_options)):
        name = COMPARED_SIDES[side.side]
        if isinstance(side.engine, ServerEngine):
            refuse_options(side.engine, values, name, is_url=isinstance(side.source, Url))
        elif isinstance(side.engine, Path):
            raise UsageError(f"{name}: a runtime.py cannot be compared with a server.")
        elif values:
            raise UsageError(
                f"{name}: beside a server, only a server takes options. Use --base-option or"
                " --head-option for that side, or mlx-lm-server as this one's engine."
            )
    if len(set(options.models)) > 1 and any(isinstance(side.source, Url) for side in (base, head)):
        raise UsageError("A server at a URL is compared on one model. Give one --model.")


def refuse_wrong_formats(
    side: Recipe, models: Sequence[NamedModel], reference: Path | str | None = None
) -> None:
    """The model of a server at a URL is only a source of tokens, so it may be in either format."""
    name = COMPARED_SIDES[side.side]
    server = side.engine if isinstance(side.engine, ServerEngine) else None
    is_started = not isinstance(side.source, Url)
    reads_a_gguf = server is not None and server.file.api != "mlx-lm-server"
    for model in models:
        if model.is_gguf and (reference or (is_started and not reads_a_gguf)):
            who = "--reference" if reference else name
            raise UsageError(
                f"{who} cannot load {model.name}, which is a GGUF file. Name the model's folder, or"
                " compare llama-server or ollama. --head-model gives HEAD a model of its own."
            )
        if server and server.needs_a_gguf and is_started:
            _require_a_gguf(model, name, server)
        if server and "tokenizer.json" not in model.files:
            raise UsageError(
                f"{model.name}: has no tokenizer.json, which a comparison of servers needs. Have"
                " transformers load its tokenizer and save it again."
            )


def _require_a_gguf(model: NamedModel, side: str, engine: ServerEngine) -> None:
    if not model.is_gguf:
        raise UsageError(
            f"{side}'s {engine.name} needs a GGUF file, and {model.name} is none. Name one with"
            " --model, or for HEAD alone with --head-model."
        )
    if engine.file.api == "ollama" and "model.gguf" not in model.files:
        raise UsageError(
            f"{model.name}: Ollama takes no GGUF file in parts. Join them with llama-gguf-split."
        )
