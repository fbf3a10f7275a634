"""What a submission with a runtime is given, and what it provides."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol


@dataclass(frozen=True)
class Context:
    memory_bytes: int
    """The cap on the whole process tree."""
    max_tokens: int
    """The most tokens in one request, prompt included."""
    chunk_tokens: int
    """The most tokens in one call to begin() or step()."""
    scratch: Path
    """A writable folder that dies with the worker."""
    float32: bool = False
    """Whether to compute in float32. It is asked only of the baseline, to record the reference."""
    on_gpu: bool = False
    """Whether the run is on a GPU. MLX is set to that already, but another library has to ask."""
    trust_remote_code: bool = False
    """Whether the model's own Python files may be run, as after `--trust-remote-code`."""
    widens_weights: bool = True
    """If not, the weights would not fit in float32. Widen each only while it is being used."""


class Runtime(Protocol):
    """What `load(weights, context)` in runtime.py returns.

    Logits are an mx.array, or any array that NumPy or DLPack can read.
    It may also have `state()`, whose arrays are evaluated after each prefill chunk, and
    `counters()`, a mapping of running totals.

    On the generate track it may instead have `generate(requests)`, which takes a sequence of
    `Request` and yields each `Token`. One that has only `begin` and `step` gets a plain loop.

    `referee compare` also uses `lacks`, the kinds of scenario to skip, and `sample(logprobs,
    temperature, count)`, which returns that many tokens from the engine's own sampler.
    """

    def begin(self, tokens: list[int]) -> Any:
        """Start a new request. Return the next token's logits, of shape (vocab,)."""

    def step(self, tokens: list[int]) -> Any:
        """Append one token, or a further prefill chunk. Return the next token's logits."""
