"""Says to `generate` how a token is to be chosen, and watches it choose."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import LogitsProcessor

from mlx_referee.completions import CompletionRequest, DeclinedError, SamplerSettings

PROCESSORS = ("logit_bias", "repetition_penalty", "no_repeat_ngram_size", "suppress_tokens")
WARPERS = ("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")
"""Both are in the order in which transformers applies them."""


def sampling_options(sampling: SamplerSettings) -> dict[str, Any]:
    """Return the fields of a generation config."""
    given = sampling.given()
    if lacking := given.keys() - {*PROCESSORS, *WARPERS}:
        raise DeclinedError(f"its generate has no {min(lacking)}")
    options: dict[str, Any] = {
        "do_sample": sampling.temperature > 0,
        "repetition_penalty": sampling.repetition_penalty,
        "no_repeat_ngram_size": sampling.no_repeat_ngram_size,
    }
    if sampling.logit_bias:
        options["sequence_bias"] = [[[token], float(bias)] for token, bias in sampling.logit_bias]
    if sampling.suppress_tokens:
        options["suppress_tokens"] = list(sampling.suppress_tokens)
    if options["do_sample"]:
        options["top_k"] = 0  # its default is 50
        options |= {name: given[name] for name in WARPERS if name in given}
    return options


class Choices(LogitsProcessor):  # type: ignore[misc]
    """Notes log-probabilities and enforces scripts. It runs after penalties and before warpers."""

    def __init__(self, requests: Sequence[CompletionRequest], prompt_width: int) -> None:
        self._requests = requests
        self._prompt_width = prompt_width
        self._wants_logprobs = any(request.logprobs for request in requests)
        self._logprobs: dict[int, Any] = {}

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        position = input_ids.shape[1] - self._prompt_width
        if self._wants_logprobs:
            # A drafter comes here too, but the model is always the last at a position.
            self._logprobs[position] = scores.log_softmax(dim=-1).cpu().numpy()
        for row, request in enumerate(self._requests):
            if request.script:
                token = request.script[min(position, len(request.script) - 1)]
                scores = scores.clone()
                scores[row] = -torch.inf
                scores[row, token] = 0
        return scores

    def logprobs(self, row: int, position: int) -> Any:
        return self._logprobs[position][row] if self._wants_logprobs else None
