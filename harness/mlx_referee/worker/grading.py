"""Writes a reference's logits to a file, and holds another model's to them, one row at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mlx_referee.completions import TokenGrade
from mlx_referee.sampling import Floats, as_floats
from mlx_referee.worker.logits import InvalidLogitsError

_FLOOR = -1e4
"""The log-probability of a token that a side rules out. It keeps every sum finite."""


def write_rows(rows: Iterable[Floats], path: Path) -> None:
    with path.open("wb") as file:
        for row in rows:
            file.write(_checked(row).tobytes())


def grade_rows(rows: Iterable[Floats], path: Path, tokens: list[int]) -> Iterator[TokenGrade]:
    """The file has a row for each of `tokens`, which are the text's own."""
    row_bytes = path.stat().st_size // len(tokens)
    with path.open("rb") as file:
        for token, row in zip(tokens, rows, strict=False):
            yield grade_token(np.frombuffer(file.read(row_bytes), np.float32), _checked(row), token)


def grade_token(base_logits: Floats, head_logits: Floats, token: int) -> TokenGrade:
    width = max(len(base_logits), len(head_logits))  # one may have its vocabulary padded
    base = _logprobs(base_logits, width)
    head = _logprobs(head_logits, width)
    return TokenGrade(
        kl=max(float(np.sum(np.exp(base) * (base - head))), 0.0),
        agrees=bool(base.argmax() == head.argmax()),
        base_loss=-float(base[token]),
        head_loss=-float(head[token]),
    )


def _logprobs(logits: Floats, width: int) -> NDArray[np.float64]:
    shifted = np.full(width, _FLOOR)
    shifted[: len(logits)] = np.maximum(logits.astype(np.float64) - logits.max(), _FLOOR)
    logprobs: NDArray[np.float64] = shifted - np.log(np.exp(shifted).sum())
    return logprobs


def _checked(row: Floats) -> Floats:
    values = as_floats(row)
    if values.ndim != 1 or not np.isfinite(values.max()):
        raise InvalidLogitsError("A graded token's logits are not one row of finite numbers.")
    return values
