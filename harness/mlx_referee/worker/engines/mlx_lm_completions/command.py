"""One request through the command `mlx_lm.generate`, run within this process."""

from collections.abc import Iterator
from pathlib import Path

from mlx_referee.completions import CompletionRequest, DeclinedError, Ending, EngineSetup, Piece


def run_command(
    weights: Path, setup: EngineSetup, index: int, request: CompletionRequest
) -> Iterator[Piece | Ending]:
    raise DeclinedError("it has no command")
