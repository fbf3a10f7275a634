"""What an engine provides to a comparison's checks, and the parts that all engines share."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from mlx_referee.completions import FAR, CompletionRequest, Ending, EngineSetup, EngineTraits, Piece
from mlx_referee.sampling import Floats, as_floats, best_tokens

READ_CHUNK_TOKENS = 512
_DRAFTER_NOISE_ROWS = 7


class Completer(Protocol):
    """What `load_completer(weights, context, options)` in a shipped engine returns.

    It computes in float32 if `context.float32` is set, and otherwise in the model's own type, on a
    CPU too. Any method raises DeclinedError for what the engine cannot do.
    """

    def traits(self) -> EngineTraits: ...

    def set_up(self, setup: EngineSetup) -> None:
        """Forget all earlier requests, and treat those that follow in this way."""

    def complete(self, requests: Sequence[CompletionRequest]) -> Iterator[Piece | Ending]:
        """Do the requests together if the setup is `batched`, and otherwise one after another.

        An end token is a piece too, with no text of its own.
        """

    def plain_logits(self, tokens: Sequence[int], positions: Sequence[int]) -> Floats:
        """Run the model once on all the tokens, with no cache. Give a row for each position."""

    def read_logits(self, tokens: Sequence[int], first: int) -> Iterator[Floats]:
        """Yield the row that predicts each token from `first` on. It may take many in a pass."""

    def decode_logits(self, tokens: Sequence[int], first: int) -> Iterator[Floats]:
        """Yield the same rows from the engine's own loop, as it is set up, a token at a time."""

    def dequantise(self) -> None:
        """Unpack quantised weights, if that makes the same model quicker on a CPU."""


def finite(logprobs: Any) -> Floats:
    """Put a figure that JSON can hold, and that nothing will match, for infinities and NaN."""
    return np.nan_to_num(as_floats(logprobs), nan=FAR, posinf=FAR, neginf=-FAR)


def make_piece(
    index: int,
    request: CompletionRequest,
    token: int,
    logprobs: Any,
    text: str = "",
    from_draft: bool = False,
) -> Piece:
    """`logprobs` has the whole vocabulary. It is read only if the request asks for it."""
    if not request.logprobs:
        return Piece(index, token, text, from_draft=from_draft)
    values = finite(logprobs)
    ids = best_tokens(values, request.top_tokens)
    return Piece(
        request=index,
        token=token,
        text=text,
        logprob=float(values[token]),
        top_ids=tuple(ids.tolist()),
        top_logprobs=tuple(values[ids].tolist()),
        from_draft=from_draft,
    )


def drafter_noise(scale: float, vocabulary: int) -> Floats:
    """Return rows to add to a drafter's logits. A token takes the row of its id, wrapped round."""
    noise = np.random.default_rng(0).normal(size=(_DRAFTER_NOISE_ROWS, vocabulary))
    return (scale * noise).astype(np.float32)
